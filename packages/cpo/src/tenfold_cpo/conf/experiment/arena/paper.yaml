# @package _global_
# The paper's judge here is DeepSeek-R1: set arena.judge.model and arena.judge.base_url.
runner: {workers: 1, gpus: 1}
arena: {matches: 50, turns: 15}
examples:
  qwen: {model: Qwen/Qwen2.5-7B-Instruct, max_tokens: 128}
  llama: {model: meta-llama/Meta-Llama-3-8B-Instruct, max_tokens: 128}
