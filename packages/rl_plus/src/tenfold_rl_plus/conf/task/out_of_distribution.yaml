# The paper's six benchmarks outside mathematics.
defaults:
  - science_benchmarks
  - /task@tasks.humaneval: humaneval
  - /task@tasks.leetcode: leetcode
  - /task@tasks.livecodebench: livecodebench
  - _self_
