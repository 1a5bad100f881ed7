# Does predicting the execution of its own failures make a model write better code? Both arms take equal steps.
overrides: [experiment=coderl_plus]
arms:
  CodeRL+: {}
  GRPO:
    overrides: [problems.share=0]
baseline: GRPO
