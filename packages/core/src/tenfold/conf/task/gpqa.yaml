# GPQA Diamond (Rein et al., 2023). It is gated, and its only hub split is `train`.
defaults:
  - multiple_choice
  - _self_

hub: {name: Idavidrein/gpqa, config: gpqa_diamond, test: train}
answer: [Correct Answer, reward_model.ground_truth]
options: [Correct Answer, Incorrect Answer 1, Incorrect Answer 2, Incorrect Answer 3]
