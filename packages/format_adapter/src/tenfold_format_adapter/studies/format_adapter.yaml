# Does a vote over selected formats beat a vote over samples? The arms share their answers, so only the first generates.
overrides: [experiment=format_adapter, "baselines=[self_consistency]"]
arms:
  Format-Adapter: {}
  Self-consistency:
    overrides: [method=self_consistency]
  Self-consistency at equal tokens:
    overrides: [method=self_consistency_equal_tokens]
baseline: Self-consistency
seeds: [0]
