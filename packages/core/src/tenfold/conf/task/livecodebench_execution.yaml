# Output prediction for a contest solution and an input.
defaults:
  - prediction
  - _self_

hub: {name: livecodebench/execution-v2, test: test}
