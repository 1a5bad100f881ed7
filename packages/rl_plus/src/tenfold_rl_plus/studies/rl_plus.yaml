# Do expert traces under RL-PLUS's loss beat GRPO without them?
# GRPO has no entropy bonus: while no sample is right, that would be its only gradient, and Adam would amplify it into
# noise. At scale=paper, add loss.entropy=0.001.
overrides: [experiment=rl_plus]
arms:
  RL-PLUS: {}
  GRPO:
    overrides: [rollout=independent, estimator=grpo, loss=clipped]
baseline: GRPO
metric: benchmark_mean  # the paper's average; with one benchmark it is the score
