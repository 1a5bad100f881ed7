# @package _global_
# The paper's Sokoban settings, on text. A file in paper_tasks/ changes them for each of its three benchmarks.
defaults:
  - /task: sokoban_carved
  - /sampler: vllm
  - _self_
  - optional paper_tasks: ${task}
  - /model: null

runner: {workers: 8, gpus: 1}
model: {name: Qwen/Qwen2.5-7B-Instruct, context: 1536}
sampling: {temperature: 1.0, max_tokens: 512}
train:
  steps: 200
  prompts: 32
  group_size: 8
  minibatch_size: 64
  lr: 5e-7
  weight_decay: 0.01
  lora_rank: 0
  gradient_checkpointing: true
loss: {entropy: 0.001}
eval: {every: 5, problems: 128, temperature: 0.4}
