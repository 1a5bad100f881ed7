# @package _global_
defaults:
  - laptop
  - _self_

model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
train: {batch: 4, epochs: 1, save_every: 1}
sizes: {train: 24, test: 8}
