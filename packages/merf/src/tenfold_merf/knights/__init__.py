"""The Knights and Knaves task and its rule-based reward."""
