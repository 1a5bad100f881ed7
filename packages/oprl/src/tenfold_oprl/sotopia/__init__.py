"""SOTOPIA (Zhou et al., 2024): two characters with private goals, and a judge on seven scales."""
