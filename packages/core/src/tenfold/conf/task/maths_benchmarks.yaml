# The six standard benchmarks of mathematical reasoning.
defaults:
  - suite
  - /task@tasks.aime24: aime24
  - /task@tasks.aime25: aime25
  - /task@tasks.amc: amc
  - /task@tasks.math500: math500
  - /task@tasks.minerva: minerva
  - /task@tasks.olympiadbench: olympiadbench
  - _self_
