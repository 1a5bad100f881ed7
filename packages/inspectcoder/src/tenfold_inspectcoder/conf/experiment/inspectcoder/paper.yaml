# @package _global_
# The paper's model is behind an endpoint: set sampler.base_url. Its repair sets are not published in full, so this
# takes HumanEvalFix; experiment=repair_set builds sets like the paper's.
defaults:
  - /task: humanevalfix
  - /sampler: openai
  - /repair: inspector
  - _self_

model: {name: qwen-max-2025-01-25, context: 32768}
sampling: {max_tokens: 2048}
