# The sentiment of film reviews (Socher et al., 2013).
defaults:
  - labelled
  - _self_

ask: Is this review positive?
hub: {name: stanfordnlp/sst2, train: train, test: validation}
