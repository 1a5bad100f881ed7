# @package _global_
defaults:
  - /task@tasks.sciq: sciq
  - /task@tasks.boolq: boolq
  - /task@tasks.cosmosqa: cosmosqa
  - _self_

runner: {workers: 4, gpus: 1}
model: {name: Qwen/Qwen1.5-7B, context: 1024}
train: {lr: 1e-5, lora_rank: 0, batch: 32, epochs: 2, gradient_checkpointing: true}
