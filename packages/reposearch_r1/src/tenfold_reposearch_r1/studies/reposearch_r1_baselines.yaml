# The trained agent against the same model untrained: with the tools, with retrieval, and with neither.
overrides: [experiment=reposearch_r1]
arms:
  RepoSearch-R1: {}
  Untrained agent:
    overrides: [train.steps=0]
  No retrieval:
    overrides: [train.steps=0, task.method=no_retrieval]
  BM25:
    overrides: [train.steps=0, task.method=bm25, task.limits.characters=5000]
  Iterative retrieval:
    overrides: [train.steps=0, task.method=iterative, task.limits.characters=5000, task.limits.turns=10]
baseline: No retrieval
