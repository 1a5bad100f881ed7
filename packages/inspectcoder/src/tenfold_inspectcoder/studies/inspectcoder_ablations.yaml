# Which debugger features matter? These need a model that writes valid tool calls, such as that of scale=paper.
overrides: [experiment=inspectcoder, repair=inspector]
arms:
  InspectCoder: {}
  No inspection:
    overrides: [repair.inspection=false]
  No modification:
    overrides: [repair.modification=false]
  Imagined debugger:
    overrides: [repair.debugger=imagined]
  Raw pdb:
    overrides: [repair.debugger=raw]
baseline: InspectCoder
seeds: [0]
