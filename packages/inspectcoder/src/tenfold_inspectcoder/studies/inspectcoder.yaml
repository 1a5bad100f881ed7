# Does an interactive debugger repair more than the error message alone? Decoding is greedy, so one seed is enough.
overrides: [experiment=inspectcoder]
arms:
  InspectCoder: {}
  Error only:
    overrides: [repair=error_only]
baseline: Error only
seeds: [0]
