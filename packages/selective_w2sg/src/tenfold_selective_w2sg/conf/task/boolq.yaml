# Yes-or-no questions about a passage (Clark et al., 2019).
defaults:
  - labelled
  - _self_

layout: boolq
hub: {name: google/boolq, train: train, test: validation}
