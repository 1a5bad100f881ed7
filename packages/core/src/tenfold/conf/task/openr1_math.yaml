# About 45,000 problems of OpenR1-Math with DeepSeek-R1's traces, as prepared by Yan et al. (LUFFY).
defaults:
  - maths
  - _self_

hub: {name: Elliott/Openr1-Math-46k-8192, train: train}
