# @package _global_
defaults:
  - /model: qwen2.5_7b
  - /task: knights_knaves_public
  - /sampler: vllm
  - _self_

runner: {workers: 8, gpus: 1}
model: {context: 3072}
sampling: {temperature: 1.0, max_tokens: 2048}
train: {steps: 280, prompts: 16, group_size: 8, lr: 1e-6, lora_rank: 0, gradient_checkpointing: true}
loss: {kl: 0.001, entropy: 0.001, dual_clip: null}
eval: {every: 20}

panels:
  Knights and Knaves:
    Accuracy on the other sizes: [eval/score_other_sizes]
    Accuracy by size:
      - eval/score/2_people
      - eval/score/3_people
      - eval/score/4_people
      - eval/score/5_people
      - eval/score/6_people
      - eval/score/7_people
      - eval/score/8_people
