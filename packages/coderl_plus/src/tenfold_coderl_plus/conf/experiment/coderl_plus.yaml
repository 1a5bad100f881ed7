# @package _global_
# CodeRL+: RL on writing code, mixed with predicting what the policy's own failed programs compute.
defaults:
  - /kind/rl
  - coderl_plus: ${scale}
  - _self_
  - override /problems: coderl_plus

logger:
  show: [train/generation_score, train/alignment_reward, records/harvested, train/entropy, eval/score, validation/score]

panels:
  Execution alignment:
    The two tasks: [train/generation_score, train/alignment_reward]
    Well-formed predictions: [train/alignment_well_formed]
    Records: [records/harvested, records/buffer]
    Alignment share of the batch: [records/batch_share]
    Records without variables: [records/without_variables]
    Programs out of time: [train/program_timeout]
