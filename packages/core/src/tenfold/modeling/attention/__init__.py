"""Attention backends. `interface` plugs them into transformers."""
