# @package _global_
task: {judge: {model: "${model.name}"}, partner: {max_tokens: 8}, scales: [goal, secret]}
sampling: {max_tokens: 8}
train: {prompts: 2}
eval: {problems: 2}
