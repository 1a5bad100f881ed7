# Three multiple-choice benchmarks outside mathematics.
defaults:
  - suite
  - /task@tasks.arc_challenge: arc_challenge
  - /task@tasks.gpqa: gpqa
  - /task@tasks.mmlu_pro: mmlu_pro
  - _self_
