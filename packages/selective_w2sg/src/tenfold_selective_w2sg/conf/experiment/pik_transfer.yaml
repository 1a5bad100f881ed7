# @package _global_
# How well Selective W2SG's P(IK) head transfers to other tasks and difficulties.
defaults:
  - /schema/pik_transfer
  - pik_transfer: ${scale}
  - _self_
