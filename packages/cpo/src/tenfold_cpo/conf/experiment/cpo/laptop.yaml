# @package _global_
defaults:
  - /model: smollm2_135m
  - /task: role_play_laptop
  - /sampler: torch
  - _self_

# This judge scores an empty reply as high as the small model's output, so without min_tokens replies become empty.
sampling: {min_tokens: 12, max_tokens: 24}
# This judge's scores differ by only about 0.05, so a length penalty would outweigh them. max_tokens bounds the length.
reward: {limit: null}
loss: {kl: 0.001}
rollout: {exchanges: 0}
train: {steps: 8, prompts: 3, group_size: 4, lr: 3e-4, lora_rank: 16}
eval: {every: 8, temperature: 0.7}
arena: {matches: 12, turns: 2}
