# HumanEval's solutions with one bug each (Muennighoff et al., 2023).
defaults:
  - code
  - _self_

layout: humanevalfix
hub: {name: bigcode/humanevalpack, config: python, test: test}
sandbox: {seconds: 3}
