# The English, text-only maths part of OlympiadBench (He et al., 2024).
defaults:
  - maths
  - _self_

hub: {name: math-ai/olympiadbench, test: test}
answer: [final_answer, answer, reward_model.ground_truth]
