# Trains on PRIME's contest problems, and tests generation, code reasoning and test output prediction.
defaults:
  - code_benchmarks
  - /task@tasks.livecodebench_execution: livecodebench_execution
  - /task@tasks.livecodebench_test_output: livecodebench_test_output
  - /task@train: prime_code
  - _self_
