# Section -> panel title -> metrics. The local report and the W&B dashboard both plot these.
# A paper adds its own sections under `panels:` in its experiment file.
Progress:
  Held-out score: [eval/score]
  Training score: [train/score]
  Training reward: [train/reward]
  Response tokens: [train/response_tokens]
  Turns: [train/turns]
  Tokens used: [cost/tokens]
Training health:
  Loss: [train/loss]
  Entropy: [train/entropy]
  KL from the rollout policy: [train/kl]
  Gradient norm: [train/grad_norm]
  Clipped tokens: [train/clip_fraction]
  Sampler gap: [train/sampler_gap, train/sampler_gap_p99]
  Staleness: [train/staleness, train/staleness_max]
  Tied groups: [train/tied_groups]
  Unscored episodes: [train/unscored]
  Truncated episodes: [train/truncated]
Speed:
  Seconds per step: [time/step]
  Seconds per stage: [time/rollout, time/reward, time/advantage, time/update]
  Idle fraction: [time/sampler_idle_fraction, time/trainer_idle_fraction]
  Tokens per second: [time/tokens_per_second]
  Prefix sharing: [speed/prefix_sharing]
