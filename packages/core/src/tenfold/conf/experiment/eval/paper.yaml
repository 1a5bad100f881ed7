# @package _global_
# A 7B model on your own file, with a replica on each of runner.workers GPUs.
defaults:
  - /model: qwen2.5_7b
  - /task: qa
  - /sampler: vllm
  - _self_

runner: {workers: 1, gpus: 1}
model: {context: 4096}
sampling: {max_tokens: 2048}
