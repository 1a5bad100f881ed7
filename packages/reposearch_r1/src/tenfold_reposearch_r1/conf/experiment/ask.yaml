# @package _global_
# A question about your own repository, answered with file and line references: question=... task.root=DIRECTORY.
defaults:
  - /schema/ask
  - /task: repo_qa
  - ask: ${scale}
  - _self_

task: {root: .}
sampling: {temperature: 0.2}
