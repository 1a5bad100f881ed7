# The MAA's AIME of 2024. Its only hub split is `train`.
defaults:
  - maths
  - _self_

hub: {name: HuggingFaceH4/aime_2024, test: train}
