defaults:
  - grpo
