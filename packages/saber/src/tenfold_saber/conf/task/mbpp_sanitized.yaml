# All 427 sanitized MBPP problems, as Saber's authors test them.
defaults:
  - mbpp
  - _self_

hub: {config: sanitized, train: null, test: train+test+validation+prompt}
