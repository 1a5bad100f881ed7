# Which of the method's parts matter? The oracle uses gold labels, and is an upper bound.
overrides: [experiment=selective_w2sg]
arms:
  Selective: {}
  No P(IK):
    overrides: [student.gamma=1]
  No smoothing:
    overrides: [student.alpha=1]
  Exact propagation:
    overrides: [student.exact=true]
  Frozen probe:
    overrides: [student.selector=probe]
  Own confidence:
    overrides: [student.selector=confidence]
  Oracle:
    overrides: [student.selector=oracle]
baseline: Selective
