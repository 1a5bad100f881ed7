# 500 contest problems from MATH (Hendrycks et al., 2021), as chosen by Lightman et al.
defaults:
  - maths
  - _self_

hub: {name: HuggingFaceH4/MATH-500, test: test}
