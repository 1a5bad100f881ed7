# @package _global_
# Motivation-enhanced finetuning: the training prompt describes the reward function.
defaults:
  - /kind/rl
  - merf: ${scale}
  - _self_
  - override /problems: merf
  - override /estimator: merf_${scale}  # Hydra does not let a scale file override a group

logger:
  show: [train/score, train/reward, train/well_formed, train/entropy, eval/score, validation/score]

panels:
  Knights and Knaves:
    Well-formed replies: [train/well_formed, eval/well_formed]
    Replies with no readable answer: [train/no_answer, eval/no_answer]
    Accuracy on the trained sizes: [eval/score_trained_sizes]
