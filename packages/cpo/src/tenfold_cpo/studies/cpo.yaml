# Are group-wise scores a better reward than the same judge's scores of one reply at a time?
overrides: [experiment=cpo]
arms:
  CPO: {}
  GRPO:
    overrides: [reward=sample_wise]
baseline: GRPO
metric: arena.win_rate  # over the starting model
