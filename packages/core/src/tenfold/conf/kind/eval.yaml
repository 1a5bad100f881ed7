# @package _global_
# Evaluation without training. An experiment adds /model, /task and /sampler, usually for each scale.
defaults:
  - /schema/eval
  - /reward: graded
  - _self_
