# About 25,000 contest problems from PRIME's data, in verl's layout, as prepared by Jiang et al. (CodeRL+).
defaults:
  - code
  - _self_

hub: {name: xueniki/data_CodeRLPLUS, train: train_set.parquet, test: validation_set.parquet}
sandbox: {seconds: 6}
