# @package _global_
defaults:
  - /model: qwen2.5_coder_7b
  - /task: prime_code_and_benchmarks
  - /sampler: vllm
  - _self_

runner: {workers: 8, gpus: 1}
model: {context: 8192}
sampling: {temperature: 1.0, max_tokens: 8192}
train:
  steps: 656
  prompts: 128
  group_size: 8
  minibatch_size: 512
  lr: 1e-6
  lora_rank: 0
  gradient_checkpointing: true
loss: {kl: 0.001}
eval: {every: 82}

panels:
  Progress:
    Generation: [eval/score/humaneval, eval/score/leetcode, eval/score/livecodebench]
    Reasoning about code: [eval/score/livecodebench_execution, eval/score/livecodebench_test_output]
