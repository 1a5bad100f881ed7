# @package _global_
defaults:
  - /task: sokoban
  - /sampler: torch
  - _self_
  - optional laptop_tasks: ${task}
  - /model: null

model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
train: {steps: 40, prompts: 16, group_size: 16, lr: 4e-4, lora_rank: 16}
# Solving a level is worth 11, and RLOO does not normalise. With a smaller entropy bonus, exploration soon stops.
loss: {entropy: 1.0}
eval: {every: 10, temperature: 0.4}
