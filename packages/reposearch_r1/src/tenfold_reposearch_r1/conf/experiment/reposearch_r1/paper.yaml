# @package _global_
# CoReQA is not public. Set task.path and task.root to SWE-QA's questions and checkouts, and task.judge.base_url.
defaults:
  - /task: repo_qa
  - /sampler: vllm
  - _self_

runner: {workers: 8, gpus: 1}
model: {name: Qwen/Qwen3-8B, context: 30000, template: {enable_thinking: false}}
task:
  judge: {model: qwen3-coder-plus, base_url: "http://127.0.0.1:8000/v1"}
  test_share: 0.2
  validation_share: 0.2
sampling: {temperature: 1.0, max_tokens: 512}
# Two epochs of the paper's 500 questions.
train: {steps: 125, prompts: 8, group_size: 8, lr: 1e-6, lora_rank: 0, gradient_checkpointing: true}
eval: {every: 10, temperature: 0.2}
