# The paper's 294 profiles are not published: give yours with task.path. Its simulated user is a commercial model.
defaults:
  - role_play
  - _self_

test_share: 0.25
judge:
  model: Qwen/Qwen2.5-72B-Instruct
  engine: vllm
  context: 8192
  options: {colocate: false, tensor_parallel: 4}
partner: {model: "${task.judge.model}", engine: vllm, context: 8192, options: "${task.judge.options}", max_tokens: 128}
