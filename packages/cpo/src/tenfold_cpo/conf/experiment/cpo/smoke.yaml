# @package _global_
defaults:
  - /model: smollm2_135m
  - /task: role_play_smoke
  - /sampler: torch
  - _self_

sampling: {max_tokens: 12}
reward: {limit: 24, buffer: 16}
rollout: {exchanges: 1}
train: {steps: 2, prompts: 2, group_size: 3, lr: 5e-4, save_every: 1}
eval: {problems: 2}
arena: {matches: 2, turns: 2}
