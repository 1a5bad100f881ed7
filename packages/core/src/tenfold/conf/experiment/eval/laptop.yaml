# @package _global_
defaults:
  - /model: smollm2_135m
  - /task: arithmetic
  - /sampler: torch
  - _self_

sampling:
  max_tokens: ${by_task:256,1024}  # first value: the arithmetic demo; second: any other task
