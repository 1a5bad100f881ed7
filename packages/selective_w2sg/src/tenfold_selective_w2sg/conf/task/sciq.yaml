# Is a proposed answer to a science question correct? (Welbl et al., 2017; CC BY-NC 3.0)
defaults:
  - labelled
  - _self_

layout: sciq
hub: {name: allenai/sciq, train: train, test: test}
