# @package _global_
defaults:
  - /task: humaneval
  - /compare: one_token
  - _self_

runner: {workers: 1, gpus: 1}
model: {name: GSAI-ML/LLaDA-8B-Instruct, precision: bf16}
task: {sandbox: {seconds: 10}}
sampling: {max_tokens: 256, open_fence: true}
