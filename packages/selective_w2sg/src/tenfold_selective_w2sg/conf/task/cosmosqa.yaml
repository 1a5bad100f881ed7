# Is a proposed answer about a story correct? (Huang et al., 2019)
defaults:
  - labelled
  - _self_

layout: cosmosqa
hub: {name: allenai/cosmos_qa, revision: refs/convert/parquet, train: train, test: validation}
