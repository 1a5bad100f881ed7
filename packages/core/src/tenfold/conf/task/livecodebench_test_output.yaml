# A test's output, from the problem's statement alone.
defaults:
  - prediction
  - _self_

asked: test_output
hub: {name: livecodebench/test_generation, test: test}
