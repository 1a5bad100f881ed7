# @package _global_
# Any model on any task, with pass@k: a hub model, a run's final/ directory, or an endpoint.
defaults:
  - /kind/eval
  - eval: ${scale}
  - _self_
