# @package _global_
task:
  turns: 3
  think: false
  sides: [0]
  scales: [goal]
  success: 3  # this judge's scores lie around it
  test_share: 0.2
  partner: {max_tokens: 20}
  judge: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, reading: probabilities}
sampling: {temperature: 0.7, max_tokens: 20}
train: {steps: 10, prompts: 3, group_size: 4}
loss: {entropy: 0.001}
eval: {every: 10, temperature: 0.7}
