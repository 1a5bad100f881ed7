# Trains on OpenR1-Math with its traces, and tests on the six maths benchmarks.
defaults:
  - maths_benchmarks
  - /task@train: openr1_math
  - _self_

shared:
  system: >-
    First think the problem through inside <think></think>, checking your steps as you go.
    After that, write out the solution, and put the final answer inside \boxed{}.
  prefill: "<think>\n"
