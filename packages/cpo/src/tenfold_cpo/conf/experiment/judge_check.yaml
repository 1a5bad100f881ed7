# @package _global_
# A judge against reference scores: accuracy and correlation, sample-wise, group-wise and by pairs.
defaults:
  - /schema/judge_check
  - /task: role_play_${scale}
  - _self_
