# Only "No rewriting" needs new answers.
overrides: [experiment=format_adapter, "baselines=[]"]
arms:
  Format-Adapter: {}
  No rewriting:
    overrides: [formats.rewrite=false]
  No selection:
    overrides: [method=no_selection]
  No scoring:
    overrides: [method=no_scoring]
  No disagreement term:
    overrides: [method=no_disagreement]
  Gold scores:
    overrides: [method=gold_scores]
baseline: Format-Adapter
seeds: [0]
