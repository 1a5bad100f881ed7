# LeetCodeDataset (Xia et al., 2025). task.path may also be DeepSeek-Coder's contest file.
defaults:
  - code
  - _self_

layout: leetcode
hub: {name: newfacade/LeetCodeDataset, train: train, test: test}
sandbox: {seconds: 6}
