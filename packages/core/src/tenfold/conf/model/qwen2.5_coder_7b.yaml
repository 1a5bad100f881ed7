name: Qwen/Qwen2.5-Coder-7B-Instruct
