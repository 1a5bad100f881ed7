# @package _global_
task: {menu: true, turns: 5, page_size: 3}
train: {steps: 24, prompts: 6, group_size: 8}
eval: {every: 12}
