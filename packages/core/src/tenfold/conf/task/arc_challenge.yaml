# School science questions (Clark et al., 2018).
defaults:
  - multiple_choice
  - _self_

hub: {name: allenai/ai2_arc, config: ARC-Challenge, train: train, test: test}
answer: [answerKey, reward_model.ground_truth]
options: choices.text
labels: choices.label
