# @package _global_
defaults:
  - laptop
  - _self_

model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
tasks: {words: null}
train: {batch: 8, epochs: 1}
sizes: {train: 40, test: 16}
