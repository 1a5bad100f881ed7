# @package _global_
# Collects a model's own failing programs into a file that experiment=inspectcoder repairs.
defaults:
  - /schema/repair_set
  - /reward: graded
  - /model: smollm2_360m
  - /task: humaneval
  - /sampler: torch
  - _self_

sampling: {max_tokens: 512}
