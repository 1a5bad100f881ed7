# @package _global_
# The agent with its tools: a trained run's final/ directory as model.name, or an endpoint with sampler=openai.
defaults:
  - /sampler: vllm
  - _self_

model: {name: Qwen/Qwen3-8B, context: 30000, template: {enable_thinking: false}}
sampling: {max_tokens: 1024}
