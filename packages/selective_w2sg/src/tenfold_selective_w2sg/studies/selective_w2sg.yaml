# Does the selective student beat one that copies the weak labels? The floor and the ceiling are trained once per seed.
overrides: [experiment=selective_w2sg]
arms:
  Selective: {}
  Naive:
    overrides: [student=naive]
baseline: Naive
