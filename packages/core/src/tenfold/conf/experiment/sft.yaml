# @package _global_
# Supervised fine-tuning on a task's worked solutions.
defaults:
  - /kind/rl
  - grpo: ${scale}
  - sft: ${scale}
  - _self_
  - override /rollout: demonstrations
  - override /loss: likelihood

logger:
  show: [train/loss, eval/score, validation/score]
