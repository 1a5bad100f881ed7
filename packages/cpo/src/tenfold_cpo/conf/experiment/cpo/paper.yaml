# @package _global_
# 8 GPUs for the policy and 4 for the judge. The paper starts from a role-play SFT model: set model.name to yours.
defaults:
  - /model: qwen2.5_7b
  - /task: role_play_paper
  - /sampler: vllm
  - _self_

runner: {workers: 8, gpus: 1}
model: {context: 8192}
sampling: {temperature: 1.0, max_tokens: 128}
reward: {limit: 128, buffer: 60}
train: {steps: 200, prompts: 32, group_size: 8, lr: 1e-6, lora_rank: 0, gradient_checkpointing: true}
loss: {clip: 0.2, kl: 0.001}
eval: {every: 20, temperature: 0.7}
arena: {matches: 50, turns: 15}  # the paper's judge is DeepSeek-R1: set arena.judge.model and arena.judge.base_url
