defaults:
  - facts
  - _self_

topic: places
