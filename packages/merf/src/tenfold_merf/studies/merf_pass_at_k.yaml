# pass@1 to pass@8 at temperature 1, where the main study decodes greedily.
overrides: [experiment=merf, eval.samples=8]
arms:
  MeRF: {}
  No motivation:
    overrides: [problems.variant=none]
baseline: No motivation
metric: pass@8
