# @package _global_
defaults:
  - /model: smollm2_360m
  - /task: facts_hard
  - /task@auxiliary: facts_places
  - _self_
  - optional laptop_students: ${student}

model: {context: 256}
weak: {model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}}
train: {lr: 5e-4, lora_rank: 16, batch: 16, epochs: 2}
sizes: {train: 600, test: 400}
