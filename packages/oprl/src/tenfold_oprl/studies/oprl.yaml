# Do OPRL's step rewards beat the outcome reward alone? Both arms use RLOO and the same settings.
overrides: [experiment=oprl]
arms:
  OPRL: {}
  RLOO:
    overrides: [advantage=outcome]
baseline: RLOO
seeds: [0, 1, 2]
metric: score
