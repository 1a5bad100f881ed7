# @package _global_
# Grades a file of responses, with no model: responses=FILE task=gsm8k [task.path=FILE].
defaults:
  - /schema/score
  - /reward: graded
  - /task: qa
  - _self_
