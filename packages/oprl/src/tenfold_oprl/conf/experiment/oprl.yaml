# @package _global_
# Online Process Reward Learning: step credit from a reward model trained on whole episodes.
defaults:
  - /kind/rl
  - oprl: ${scale}
  - _self_
  - override /advantage: oprl
  - override /estimator: rloo

logger:
  show: [train/score, train/reward, train/entropy, prm/loss, prm/accuracy, eval/score, validation/score]

panels:
  Process reward model:
    Loss on unseen pairs: [prm/loss]
    Unseen pairs in the right order: [prm/accuracy]
    Pairs: [prm/pairs]
    Size of the step rewards: [prm/step_reward]
    Gradient norm: [prm/grad_norm]
