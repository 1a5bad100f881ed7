"""Sweeps: many runs from one command, defined by a Hydra multirun or by a study file."""
