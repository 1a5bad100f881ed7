# @package _global_
# InspectCoder: a model repairs programs by driving a debugger. task=own_file repairs your own file.
defaults:
  - /schema/inspectcoder
  - /reward: graded
  - inspectcoder: ${scale}
  - _self_

panels:
  Repairs:
    Resolve rate: [eval/resolved, eval/passes_visible_tests]
    Fixes per hour: [eval/fixes_per_hour]
    Calls for each task: [eval/model_calls, eval/debugger_calls, eval/patches]
