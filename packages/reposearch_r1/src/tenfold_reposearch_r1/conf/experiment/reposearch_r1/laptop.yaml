# @package _global_
defaults:
  - /model: smollm2_135m
  - /task: lookups_menu
  - /sampler: torch
  - _self_

sampling: {max_tokens: 48}
train: {steps: 24, prompts: 16, group_size: 4, lr: 4e-4, lora_rank: 16}
eval: {every: 12, temperature: 0.2}
