# @package _global_
# Saber: adaptive, backtracking decoding for masked diffusion models, compared with standard decoders.
defaults:
  - /schema/saber
  - /reward: graded
  - /decoder: saber
  - saber: ${scale}
  - _self_
