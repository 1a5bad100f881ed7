# @package _global_
defaults:
  - /model: smollm2_135m
  - /task: chains
  - /sampler: torch
  - _self_

sampling: {max_tokens: 28}
train: {steps: 40, prompts: 8, group_size: 8, minibatch_size: 32, lr: 3e-4}
eval: {every: 40, problems: 64, samples: 8, temperature: 0.6}

panels:
  Progress:
    Held-out pass@k: [eval/pass@1, eval/pass@2, eval/pass@4]
