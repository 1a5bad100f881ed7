defaults:
  - facts
  - _self_

topic: words
