# Does describing the reward in the prompt beat the same run without it?
overrides: [experiment=merf]
arms:
  MeRF: {}
  No motivation:
    overrides: [problems.variant=none]
baseline: No motivation
