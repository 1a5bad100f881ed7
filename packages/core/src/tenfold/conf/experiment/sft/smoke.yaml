# @package _global_
# A solution longer than sampling.max_tokens is excluded from training.
sampling:
  max_tokens: ${by_task:16,512}
