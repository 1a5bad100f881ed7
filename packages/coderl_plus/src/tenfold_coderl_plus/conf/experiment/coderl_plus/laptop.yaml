# @package _global_
defaults:
  - /model: smollm2_135m
  - /task: scripts
  - /sampler: torch
  - _self_

problems: {reasoning: false, seconds: 0.25}
sampling: {max_tokens: 32}
train: {steps: 20, prompts: 10, group_size: 8, lr: 2e-4}
loss: {kl: 0.001}
eval: {every: 10}
