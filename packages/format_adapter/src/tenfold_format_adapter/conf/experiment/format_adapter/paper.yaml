# @package _global_
# Also task=math500, task=arc_challenge and task=gpqa.
defaults:
  - /model: llama3.1_8b
  - /task: gsm8k
  - /sampler: vllm
  - _self_

runner: {workers: 1, gpus: 1}
model: {context: 8192}
formats: {categories: 4, each: 4}
sampling: {max_tokens: 1024}
