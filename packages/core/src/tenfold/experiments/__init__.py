"""The kinds of experiment: their config schemas, and how each one runs."""
