# @package _global_
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct}
task: {max_moves: 1, turns: 2}
train: {steps: 12, prompts: 6, group_size: 8}
eval: {every: 12}
