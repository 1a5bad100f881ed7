# Output prediction for short functions (Gu et al., 2024). task.asked=input asks for its input instead.
defaults:
  - prediction
  - _self_

hub: {name: cruxeval-org/cruxeval, test: test}
