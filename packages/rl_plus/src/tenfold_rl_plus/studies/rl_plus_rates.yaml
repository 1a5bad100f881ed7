# Would another learning rate serve the baseline better? Scored on validation, with a seed outside the main study.
overrides: [experiment=rl_plus, rollout=independent, estimator=grpo, loss=clipped, eval.validation=true]
arms:
  GRPO: {}
  GRPO at a third of the rate:
    overrides: [train.lr=1e-4]
  GRPO at three times the rate:
    overrides: [train.lr=1e-3]
baseline: GRPO
seeds: [3]
metric: validation_score
