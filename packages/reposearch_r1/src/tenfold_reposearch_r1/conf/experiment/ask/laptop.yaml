# @package _global_
# A model this small cannot call the tools, so it reads the passages that BM25 retrieves.
defaults:
  - /model: smollm2_1.7b
  - /sampler: torch
  - _self_

task: {method: bm25, limits: {passages: 4, characters: 1500}}
sampling: {max_tokens: 128}
