# Undergraduate science problems (Lewkowycz et al., 2022). Some files have only a boxed solution.
defaults:
  - maths
  - _self_

hub: {name: math-ai/minervamath, test: test}
answer: [answer, reward_model.ground_truth, solution]
