# Functions from docstrings (Chen et al., 2021). task.path may also be the extended HumanEval-ET file.
defaults:
  - code
  - _self_

layout: humaneval
hub: {name: openai/openai_humaneval, test: test}
sandbox: {seconds: 3}
