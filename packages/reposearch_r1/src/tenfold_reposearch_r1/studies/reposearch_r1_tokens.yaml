# The same comparison at equal generated tokens. The budget suits the laptop scale; override it with train.tokens.
overrides: [experiment=reposearch_r1, train.steps=100000, train.tokens=29000]
arms:
  RepoSearch-R1: {}
  GRPO:
    overrides: [rollout=independent, task.step_weight=0]
baseline: GRPO
