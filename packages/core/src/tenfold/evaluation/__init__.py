"""Held-out evaluation and its results."""
