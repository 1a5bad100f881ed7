# Questions whose answers are compared by math-verify. The maths benchmarks extend this config.
defaults:
  - qa
  - _self_

grader: maths
system: Work the problem out step by step, and end with the final answer inside \boxed{}.
