# @package _global_
# The RL loop with its default stages. An experiment adds /model, /task and /sampler, usually for each scale.
defaults:
  - /schema: rl
  - /problems: shuffled
  - /rollout: independent
  - /reward: graded
  - /advantage: outcome
  - /estimator: grpo
  - /loss: clipped
  - /panels: rl
  - _self_

loss:
  correction_cap: ${if_off_policy:2.0,null}
logger:
  show: [train/reward, train/loss, train/entropy, eval/score, validation/score]
