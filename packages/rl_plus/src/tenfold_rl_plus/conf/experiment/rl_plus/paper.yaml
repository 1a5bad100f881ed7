# @package _global_
defaults:
  - /model: qwen2.5_math_7b_16k
  - /task: openr1_and_benchmarks
  - /sampler: vllm
  - _self_

runner: {workers: 8, gpus: 1}
model: {context: 9216}
sampling: {temperature: 1.0, max_tokens: 8192}
train:
  steps: 600
  prompts: 128
  group_size: 8
  minibatch_size: 512
  lr: 1e-6
  lora_rank: 0
  gradient_checkpointing: true
eval: {every: 50, samples: 5, temperature: 0.6}

panels:
  Progress:
    Mean over the benchmarks: [eval/benchmark_mean]
    Each benchmark:
      - eval/score/aime24
      - eval/score/aime25
      - eval/score/amc
      - eval/score/math500
      - eval/score/minerva
      - eval/score/olympiadbench
