# @package _global_
defaults:
  - laptop
  - _self_

train: {steps: 2, prompts: 2, group_size: 4, save_every: 1}
eval: {problems: 4}
