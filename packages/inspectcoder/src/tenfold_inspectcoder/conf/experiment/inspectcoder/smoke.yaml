# @package _global_
defaults:
  - /model: smollm2_135m
  - /task: easy_bugs
  - /sampler: torch
  - /repair: guided
  - _self_

sampling: {max_tokens: 40}
repair: {patches: 1, start_replies: true}
eval: {problems: 2}
