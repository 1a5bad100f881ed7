# MMLU-Pro (Wang et al., 2024).
defaults:
  - multiple_choice
  - _self_

hub: {name: TIGER-Lab/MMLU-Pro, test: test}
