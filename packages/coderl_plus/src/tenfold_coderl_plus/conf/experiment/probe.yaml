# @package _global_
# CodeRL+'s linear probe: how well each layer of a model encodes the values of a program's variables.
defaults:
  - /schema/probe
  - /model: smollm2_135m
  - /task: scripts
  - _self_

axis: layer
panels:
  Probe:
    Test error by layer: [probe/mse, probe/mse_shuffled, probe/mse_of_mean]
