# Must the motivation be correct and complete? Does it act in training or at evaluation? Is it only more entropy?
overrides: [experiment=merf]
arms:
  MeRF: {}
  Suboptimal motivation:
    overrides: [problems.variant=suboptimal]
  Adverse motivation:
    overrides: [problems.variant=adverse]
  Also at evaluation:
    overrides: [problems.in_evaluation=true]
  Only at evaluation:
    overrides: [problems.in_training=false, problems.in_evaluation=true]
  No motivation:
    overrides: [problems.variant=none]
  No motivation at temperature 1.2:
    overrides: [problems.variant=none, sampling.temperature=1.2]
baseline: No motivation
