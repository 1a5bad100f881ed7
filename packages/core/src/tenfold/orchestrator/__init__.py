"""The training loops: RL steps, supervised steps, updates, checkpoints and metrics."""
