# One-step and two-step word problems (Patel et al., 2021).
defaults:
  - maths
  - _self_

hub: {name: ChilleD/SVAMP, train: train, test: test}
context: body
