# @package _global_
defaults:
  - /model: smollm2_135m
  - /task: arithmetic
  - /sampler: torch
  - _self_

sampling: {max_tokens: 16}
train: {steps: 2, prompts: 2, group_size: 4, lr: 2e-4, save_every: 1}
eval: {problems: 4}
