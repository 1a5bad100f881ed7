# Do groups from a search tree beat independent episodes at equal training steps?
overrides: [experiment=reposearch_r1]
arms:
  RepoSearch-R1: {}
  GRPO:
    overrides: [rollout=independent, task.step_weight=0]
baseline: GRPO
