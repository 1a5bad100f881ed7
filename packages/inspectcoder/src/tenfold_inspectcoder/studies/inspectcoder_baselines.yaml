# The three repair methods without an interactive debugger, with the same patch budget.
overrides: [experiment=inspectcoder]
arms:
  InspectCoder: {}
  Error only:
    overrides: [repair=error_only]
  Explain, then fix:
    overrides: [repair=explain]
  Block trace:
    overrides: [repair=block_trace]
baseline: InspectCoder
seeds: [0]
