# @package _global_
defaults:
  - /task: list_programs
  - /compare: all
  - _self_

model: {name: pretrain, precision: fp32}  # this name selects the model that `pretrain` trains
pretrain: {steps: 4000}
sampling: {max_tokens: 40}
eval: {problems: 200}
