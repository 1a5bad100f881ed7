# @package _global_
defaults:
  - /model: smollm2_135m
  - /task: arithmetic
  - /sampler: torch
  - _self_

sampling:
  max_tokens: ${by_task:32,1024}  # first value: the arithmetic demo; second: any other task
train: {steps: 30, prompts: 8, group_size: 8, lr: 2e-4}
eval: {problems: 128}
