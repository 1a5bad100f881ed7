# One search chosen from five, and an answer chosen from its result: simple enough for a 135M model to learn.
defaults:
  - lookups
  - _self_

menu: true
limits: {turns: 2, characters: 100}
test_share: 0.2
validation_share: 0.15
