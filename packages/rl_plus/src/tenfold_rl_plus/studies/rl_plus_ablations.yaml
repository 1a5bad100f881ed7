# The expert tokens' ratio and focal weight. All other settings are unchanged.
overrides: [experiment=rl_plus]
arms:
  RL-PLUS: {}
  No focal weight:
    overrides: [loss.gamma=0]
  p over the estimate:
    overrides: [loss.expert=estimate, loss.gamma=0]
  p alone:
    overrides: [loss.expert=certain, loss.gamma=0]
  p over p_old:
    overrides: [loss.expert=old, loss.gamma=0]
baseline: RL-PLUS
metric: benchmark_mean  # the paper's average; with one benchmark it is the score
