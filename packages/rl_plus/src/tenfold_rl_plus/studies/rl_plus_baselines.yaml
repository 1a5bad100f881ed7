# The other ways to use the same traces. Each arm that uses them sees the same number of traces.
# At scale=paper, the arms with GRPO take loss.entropy=0.001; rl_plus.yaml says why they have none here.
overrides: [experiment=rl_plus]
arms:
  RL-PLUS: {}
  GRPO:
    overrides: [rollout=independent, estimator=grpo, loss=clipped]
  SFT:
    overrides: [rollout=demonstrations, loss=likelihood]
  SFT then GRPO:
    overrides:
      - rollout=independent
      - estimator=grpo
      - loss=clipped
      - warm_start.steps=${train.steps}
      - warm_start.prompts=${train.prompts}
  GRPO with an SFT loss:
    overrides: [loss.expert=likelihood]
  LUFFY:
    overrides: [loss.expert=luffy, loss.gamma=0]
baseline: RL-PLUS
metric: benchmark_mean  # the paper's average; with one benchmark it is the score
