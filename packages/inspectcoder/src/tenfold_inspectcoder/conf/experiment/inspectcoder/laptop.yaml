# @package _global_
defaults:
  - /model: smollm2_360m
  - /task: easy_bugs
  - /sampler: torch
  - /repair: guided
  - _self_

sampling: {max_tokens: 80}
repair: {patches: 2, start_replies: true}
