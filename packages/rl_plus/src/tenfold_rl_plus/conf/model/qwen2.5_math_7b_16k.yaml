name: Elliott/Qwen2.5-Math-7B-16k-think  # Qwen2.5-Math-7B, with its context extended to fit the traces
