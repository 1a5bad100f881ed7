# The puzzles of Xie et al. (2024), from the hub.
defaults:
  - knights_knaves
  - _self_

hub: {name: K-and-K/knights-and-knaves, train: train/*.jsonl, test: test/*.jsonl}
