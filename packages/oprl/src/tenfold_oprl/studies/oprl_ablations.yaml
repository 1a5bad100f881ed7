# The paper's ablations, all on RLOO.
overrides: [experiment=oprl]
arms:
  OPRL: {}
  Outcome only:
    overrides: [advantage=outcome]
  Environment step rewards:
    overrides: [advantage=environment_steps]
  Merged rewards:
    overrides: [advantage=oprl_merged]
  Token-level rewards:
    overrides: [advantage=oprl_tokens]
baseline: OPRL
