# The other ways to learn from the same judge, with sample-wise (s) and group-wise (g) scores.
overrides: [experiment=cpo]
arms:
  CPO: {}
  No length penalty:  # the same as CPO at the laptop scale, which has none
    overrides: [reward.limit=null]
  GRPO:
    overrides: [reward=sample_wise]
  RFT (s):
    overrides: [reward=sample_wise, advantage=rft, loss=likelihood, loss.kl=0]
  RFT (g):
    overrides: [advantage=rft, loss=likelihood, loss.kl=0]
  DPO (s):
    overrides: [reward=sample_wise, advantage=dpo, loss.mean=constant, loss.length=1, loss.kl=0]
  DPO (g):
    overrides: [advantage=dpo, loss.mean=constant, loss.length=1, loss.kl=0]
baseline: CPO
metric: arena.win_rate
