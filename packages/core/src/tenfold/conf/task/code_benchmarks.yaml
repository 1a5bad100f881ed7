# Three benchmarks of code generation.
defaults:
  - suite
  - /task@tasks.humaneval: humaneval
  - /task@tasks.leetcode: leetcode
  - /task@tasks.livecodebench: livecodebench
  - _self_
