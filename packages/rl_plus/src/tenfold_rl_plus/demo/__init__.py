"""A generated task for laptop runs. It is not from the paper."""
