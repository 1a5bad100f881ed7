# The MAA's AIME of 2025.
defaults:
  - maths
  - _self_

hub: {name: math-ai/aime25, test: test}
