# @package _global_
# RL-PLUS: an expert's trace joins each group, under multiple importance sampling and a focal weight.
defaults:
  - /kind/rl
  - rl_plus: ${scale}
  - _self_
  - override /rollout: rl_plus
  - override /estimator: group_mean
  - override /loss: rl_plus

logger:
  show: [train/score, train/traces_used, train/entropy, eval/score, validation/score]

panels:
  Expert traces:
    Groups with a trace: [train/traces_used]
    Traces left out: [train/traces_missing, train/traces_too_long, train/traces_wrong]
