# @package _global_
defaults:
  - /model: smollm2_135m
  - /task: knights_knaves_easy
  - /sampler: torch
  - _self_

sampling: {max_tokens: 24}
train: {steps: 24, prompts: 12, group_size: 8, lr: 4e-4, micro_tokens: 2048}
# With GRPO's normalisation or a small entropy bonus, the policy collapses to one answer within a few steps.
loss: {kl: 0.001, entropy: 0.5, dual_clip: null}
eval: {every: 12}
