# @package _global_
defaults:
  - /model: smollm2_135m
  - /task: stories
  - /sampler: torch
  - _self_

formats: {source: fixed, generator: {max_tokens: 8}}
scorer: {reading: probabilities}
sampling: {max_tokens: 12}
eval: {problems: 2}
