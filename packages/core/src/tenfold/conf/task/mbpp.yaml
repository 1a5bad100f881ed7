# Basic programming problems (Austin et al., 2021). task.path may also be the sanitized or the MBPP-ET file.
defaults:
  - code
  - _self_

layout: mbpp
hub: {name: google-research-datasets/mbpp, config: full, train: train, test: test}
sandbox: {seconds: 10}
