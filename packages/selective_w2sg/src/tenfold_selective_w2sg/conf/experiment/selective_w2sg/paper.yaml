# @package _global_
# OpenAI's settings. Its first-generation Qwen models need remote code, so the strong one here is a later Qwen.
defaults:
  - /task: sciq
  - /task@auxiliary: boolq
  - _self_

runner: {workers: 4, gpus: 1}
model: {name: Qwen/Qwen1.5-7B, context: 1024}
weak: {model: {name: openai-community/gpt2-large, context: 1024}}
train: {lr: 1e-5, lora_rank: 0, batch: 32, epochs: 2, gradient_checkpointing: true}
sizes: {train: 20000, test: 10000}
