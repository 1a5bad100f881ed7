# @package _global_
# RepoSearch-R1: a repository agent trained on groups from a search tree.
defaults:
  - /kind/rl
  - reposearch_r1: ${scale}
  - _self_
  - override /rollout: tree_search

logger:
  show: [train/score, train/entropy, train/tied_groups, train/tree_leaves, eval/score, validation/score]

panels:
  Search:
    Size of a tree: [train/tree_nodes, train/tree_leaves, train/group_size]
    Failed turns in an episode: [train/malformed, train/tool_errors]
    Episodes without an answer: [train/no_answer]
    Judge calls in a step: [cost/judge_calls]
