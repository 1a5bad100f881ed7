# @package _global_
arena: {matches: 2, turns: 2}
examples:
  calm: {model: "${task.partner.model}", max_tokens: 8}
  wild: {model: "${task.partner.model}", max_tokens: 8, temperature: 5}
