# 83 problems from the MAA's AMC 12 of 2022 and 2023. Its only hub split is `train`.
defaults:
  - maths
  - _self_

hub: {name: AI-MO/aimo-validation-amc, test: train}
