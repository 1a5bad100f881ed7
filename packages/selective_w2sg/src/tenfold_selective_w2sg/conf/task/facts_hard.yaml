# Every negative is within a family, which leaves an accuracy gap between a 135M model and a 360M one.
defaults:
  - facts
  - _self_

hard_share: 1
test_share: 0.3
validation_share: 0.1
