"""A run: its directory, its records, its checkpoints and its W&B run."""
