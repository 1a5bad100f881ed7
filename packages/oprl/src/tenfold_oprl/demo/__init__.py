"""Built-in data and simplified environments for laptop runs. None of it is from the paper."""
