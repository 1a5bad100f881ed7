# @package _global_
defaults:
  - laptop
  - _self_
  - optional smoke_tasks: ${task}

sampling: {max_tokens: 16}
train: {steps: 2, prompts: 4, group_size: 4, save_every: 1}
eval: {problems: 8}
