# @package _global_
defaults:
  - laptop
  - _self_

train: {steps: 2, prompts: 3, save_every: 1}
eval: {problems: 1}
