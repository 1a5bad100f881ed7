runner:
  workers: 1
  cpus: 1
  gpus: null
  restarts: 3
  _target_: tenfold.runner.local.LocalRunner
experiment: oprl
scale: smoke
seed: 0
arm: null
run_dir: run
resume: auto
logger:
  mode: disabled
  project: tenfold
  entity: null
  group: null
  timeout_seconds: 30.0
  transcripts: 1
  show:
  - train/score
  - train/reward
  - train/entropy
  - prm/loss
  - prm/accuracy
  - eval/score
  - validation/score
axis: step
panels:
  Progress:
    Held-out score:
    - eval/score
    Training score:
    - train/score
    Training reward:
    - train/reward
    Response tokens:
    - train/response_tokens
    Turns:
    - train/turns
    Tokens used:
    - cost/tokens
  Training health:
    Loss:
    - train/loss
    Entropy:
    - train/entropy
    KL from the rollout policy:
    - train/kl
    Gradient norm:
    - train/grad_norm
    Clipped tokens:
    - train/clip_fraction
    Sampler gap:
    - train/sampler_gap
    - train/sampler_gap_p99
    Tied groups:
    - train/tied_groups
    Unscored episodes:
    - train/unscored
    Truncated episodes:
    - train/truncated
  Speed:
    Seconds per step:
    - time/step
    Seconds per stage:
    - time/rollout
    - time/reward
    - time/advantage
    - time/update
    Tokens per second:
    - time/tokens_per_second
    Prefix sharing:
    - speed/prefix_sharing
  Process reward model:
    Loss on unseen pairs:
    - prm/loss
    Unseen pairs in the right order:
    - prm/accuracy
    Pairs:
    - prm/pairs
    Size of the step rewards:
    - prm/step_reward
    Gradient norm:
    - prm/grad_norm
model:
  name: model
  precision: fp32
  context: null
  share_prefixes: true
  template: {}
task:
  turns: 2
  view: offsets
  history: 0
  think: false
  path: null
  eval_path: null
  size: 6
  rooms: 0
  max_moves: 1
  _target_: tenfold_oprl.sokoban.task.Sokoban
sampler:
  max_rows: null
  cache_gb: null
  _target_: tenfold.sampling.torch.TorchSampler
sampling:
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  min_tokens: 0
  max_tokens: 16
train:
  lr: 0.01
  warmup_steps: 0
  decay_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  lora_rank: 1
  lora_alpha: 32.0
  micro_tokens: null
  gradient_checkpointing: false
  steps: 2
  tokens: null
  prompts: 4
  group_size: 4
  minibatch_size: 0
  epochs: 1
  save_every: 0
warm_start:
  steps: 0
  prompts: 16
  lr: null
eval:
  problems: 4
  samples: 1
  temperature: 0.4
  top_p: 1.0
  top_k: 0
  every: 10
  validation: false
problems:
  _target_: tenfold.rl.problems.Problems
rollout:
  _target_: tenfold.rl.rollout.Rollout
reward:
  path: null
  name: null
  weights: []
  form: auto
  _target_: tenfold.rl.reward.Reward
advantage:
  beta: 0.05
  success: null
  model: null
  lr_factor: 2.0
  max_grad_norm: 10.0
  weight_decay: 0.0
  alpha: 1.0
  rescale: true
  _target_: tenfold_oprl.advantage.ProcessAdvantage
estimator:
  _target_: tenfold.rl.estimators.RLOO
loss:
  clip: 0.2
  clip_high: null
  dual_clip: 3.0
  ratio: token
  mean: token
  length: null
  kl: 0.0
  entropy: 1.0
  correction_cap: null
  _target_: tenfold.rl.loss.Loss
_target_: tenfold.rl.experiment.RL
