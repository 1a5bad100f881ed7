# Names that differ only in their trailing number form one series in the plot.
defaults:
  - one_token
  - /decoder@confidence_2: schedule
  - /decoder@confidence_4: schedule
  - /decoder@confidence_8: schedule
  - /decoder@entropy: schedule
  - /decoder@margin: schedule
  - /decoder@random: schedule
  - /decoder@semi_autoregressive: schedule
  - /decoder@fast_threshold: fast_threshold
  - /decoder@fast_factor: fast_factor
  - /decoder@saber_paper: saber_paper
  - /decoder@saber_dream: saber_dream
  - /decoder@no_backtracking: saber
  - _self_

confidence_2: {tokens: 2}
confidence_4: {tokens: 4}
confidence_8: {tokens: 8}
entropy: {rank: entropy}
margin: {rank: margin}
random: {rank: random}
semi_autoregressive: {block: 8}
no_backtracking: {backtrack: false}
