# @package _global_
defaults:
  - /model: smollm2_360m
  - /task: stories
  - /sampler: torch
  - _self_

formats:
  instruction: Solve the arithmetic word problem.
  source: one_by_one
  categories: 2
  each: 2
  generator: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, max_tokens: 40, retries: 0}
scorer: {reading: probabilities}
ending: Be brief, and end with "The answer is" and the answer.
baselines: [single, self_consistency]
sampling: {max_tokens: 128}
eval: {problems: 30}
