# @package _global_
defaults:
  - /model: smollm2_360m
  - /task@tasks.kinds: facts
  - /task@tasks.places: facts_places
  - /task@tasks.words: facts_words
  - _self_

tasks:
  kinds: {test_share: 0.3}
  places: {test_share: 0.3}
  words: {test_share: 0.3}
by_difficulty: [kinds]
train: {lr: 5e-4, lora_rank: 16, batch: 16, epochs: 2}
