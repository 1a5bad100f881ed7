# @package _global_
# Format-Adapter: a model generates reasoning formats, selects the subset with the lowest estimated error, and votes.
defaults:
  - /schema/format_adapter
  - /reward: graded
  - format_adapter: ${scale}
  - _self_
