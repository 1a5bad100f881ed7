# @package _global_
model: {name: Qwen/Qwen2.5-VL-7B-Instruct}
task: {rooms: 20000, max_moves: 15, turns: 15, think: true}
