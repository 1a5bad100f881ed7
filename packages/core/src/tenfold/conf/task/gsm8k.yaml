# Grade-school word problems (Cobbe et al., 2021).
defaults:
  - maths
  - _self_

hub: {name: openai/gsm8k, config: main, train: train, test: test}
solution: [solution, target, answer]
