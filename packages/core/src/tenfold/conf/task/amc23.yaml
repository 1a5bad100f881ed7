# The 40 problems of 2023 alone. Its scores are not comparable with those of `amc`.
defaults:
  - maths
  - _self_

hub: {name: math-ai/amc23, test: test}
