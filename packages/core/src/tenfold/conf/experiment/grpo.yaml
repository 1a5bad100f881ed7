# @package _global_
# Plain RL on any task: your own questions and reward, or the baseline of a paper.
defaults:
  - /kind/rl
  - grpo: ${scale}
  - _self_
