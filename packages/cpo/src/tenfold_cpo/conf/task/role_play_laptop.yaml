# Our own characters. The judge is the smallest of its family that does better than chance.
defaults:
  - role_play
  - _self_

test_share: 0.25
validation_share: 0.1
judge: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, reading: probabilities}
partner: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_tokens: 20}
