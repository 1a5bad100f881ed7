# @package _global_
defaults:
  - /model: smollm2_135m
  - /task: arithmetic
  - /sampler: torch
  - _self_

sampling: {max_tokens: 16}
eval: {problems: 4}
