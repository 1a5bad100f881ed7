# The paper's baselines, on any task. The laptop's entropy bonus suits rewards near 10, so the arms that normalise
# their advantages get a tenth of it. At scale=paper, add loss.entropy=0.001.
overrides: [experiment=oprl]
arms:
  OPRL: {}
  RLOO:
    overrides: [advantage=outcome]
  GiGPO:
    overrides: [advantage=gigpo]
  PRIME:
    overrides: [advantage=prime]
  GRPO:
    overrides: [advantage=outcome, estimator=grpo, loss.entropy=0.1]
  REINFORCE++:
    overrides: [advantage=outcome, estimator=reinforce_plus_plus, loss.entropy=0.1]
  PPO:
    overrides: [advantage=ppo, loss.entropy=0.1]
baseline: OPRL
