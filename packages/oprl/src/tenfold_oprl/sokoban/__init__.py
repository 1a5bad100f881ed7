"""Sokoban: the rules, generated and Boxoban levels, rendering, the environment and the task."""
