"""Built-in characters for laptop runs. They are not from the paper."""
