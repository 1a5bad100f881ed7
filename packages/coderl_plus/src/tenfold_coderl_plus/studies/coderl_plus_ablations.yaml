# Which programs, from which policy, and which labels?
overrides: [experiment=coderl_plus]
arms:
  CodeRL+: {}
  Right and wrong programs:
    overrides: [problems.failed_only=false]
  Off-policy records:
    overrides: [problems.offline_steps=8]
  Output only:
    overrides: [problems.variables=0]
  The paper's reward:
    overrides: [problems.scoring=paper]
baseline: CodeRL+
