# Does Saber match the pass@1 of one token per step? Decoding is greedy, but the result depends on the model, so each
# seed trains its own. With a given model, as at scale=paper, add seed=0.
overrides: [experiment=saber, compare=none, "pretrain.seed=${seed}"]
arms:
  Saber: {}
  One token a step:
    overrides: [decoder=schedule]
baseline: One token a step
