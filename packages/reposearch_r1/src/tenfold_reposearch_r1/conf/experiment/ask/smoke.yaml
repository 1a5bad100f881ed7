# @package _global_
defaults:
  - /model: smollm2_135m
  - /sampler: torch
  - _self_

task: {method: bm25, limits: {passages: 2, characters: 200}}
sampling: {max_tokens: 16}
