# The paper's SOTOPIA comparison, on GRPO and in self-chat.
overrides: [experiment=oprl, scale=paper, task=sotopia, estimator=grpo]
arms:
  OPRL: {}
  GRPO:
    overrides: [advantage=outcome]
baseline: GRPO
