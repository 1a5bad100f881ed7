# @package _global_
# A 7B model on 8 GPUs, on your own file.
defaults:
  - /model: qwen2.5_7b
  - /task: qa
  - /sampler: vllm
  - _self_

runner: {workers: 8, gpus: 1}
model: {context: 4096}
sampling: {max_tokens: 2048}
train: {steps: 300, prompts: 64, group_size: 8, lr: 1e-6, lora_rank: 0, gradient_checkpointing: true}
eval: {every: 20, problems: 512}
