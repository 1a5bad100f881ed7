# @package _global_
arena: {matches: 12, turns: 2}
examples:
  large: {model: HuggingFaceTB/SmolLM2-360M-Instruct, max_tokens: 40}
  small: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_tokens: 40}
