"""Comparison of an extracted answer with the gold answer, one module for each kind of answer."""
