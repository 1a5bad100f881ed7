# Is another learning rate better for the baseline? Evaluated on validation, with a seed that the main study lacks.
overrides: [experiment=reposearch_r1, rollout=independent, task.step_weight=0, eval.validation=true]
arms:
  GRPO: {}
  GRPO at a third of the rate:
    overrides: [train.lr=1.3e-4]
  GRPO at three times the rate:
    overrides: [train.lr=1.2e-3]
baseline: GRPO
seeds: [3]
metric: validation_score
