# Which parts of the search matter? The paper's own ablations are not known to us.
overrides: [experiment=reposearch_r1]
arms:
  RepoSearch-R1: {}
  Constant exploration:
    overrides: [rollout.decay=1]
  No self-critique:
    overrides: [rollout.critique=false]
  No step reward:
    overrides: [task.step_weight=0]
  Random leaves:
    overrides: [rollout.varied_leaves=false]
baseline: RepoSearch-R1
