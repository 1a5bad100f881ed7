# The paper's claim: pass@k stays above the base model's at large k. See the report's pass@k figure.
# At scale=paper, the arms with GRPO take loss.entropy=0.001; rl_plus.yaml says why they have none here.
overrides:
  - experiment=rl_plus
  - eval.samples=128
  - eval.every=${train.steps}
arms:
  RL-PLUS: {}
  GRPO:
    overrides: [rollout=independent, estimator=grpo, loss=clipped]
baseline: GRPO
metric: pass@128
