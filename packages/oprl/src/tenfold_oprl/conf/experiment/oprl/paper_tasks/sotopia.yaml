# @package _global_
# Download SOTOPIA-pi's files to task.path and SOTOPIA's to task.eval_path. The paper's estimator here is grpo.
task:
  path: data/sotopia-pi
  eval_path: data/sotopia
  partner: {temperature: 0.7, max_tokens: 2048}
  judge: {model: gpt-4o, base_url: "https://api.openai.com/v1"}
model: {context: 8192}
sampling: {temperature: 0.7, max_tokens: 2048}
train: {steps: 800, prompts: 16}
eval: {every: 100, problems: null, temperature: 0.7}
