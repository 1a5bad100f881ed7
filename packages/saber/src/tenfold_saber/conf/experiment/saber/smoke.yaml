# @package _global_
defaults:
  - /task: list_programs
  - /compare: one_token
  - _self_

model: {name: pretrain, precision: fp32}
pretrain: {steps: 4, examples: 4, layers: 1, width: 24, save_every: 2}
sampling: {max_tokens: 40}
eval: {problems: 4}
