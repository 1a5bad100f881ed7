# @package _global_
train: {prompts: 1}
eval: {problems: 2}
