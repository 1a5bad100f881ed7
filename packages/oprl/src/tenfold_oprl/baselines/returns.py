"""Discounted returns, and the split of per-token values by turn."""

from itertools import accumulate

import numpy as np

from tenfold.episode import Episode


def compute_returns_to_go(rewards: np.ndarray, discount: float) -> np.ndarray:
    """Return the discounted sum of `rewards[t:]` for each index t."""
    return np.array(
        list(accumulate(rewards[::-1], lambda future_return, reward: reward + discount * future_return))[::-1]
    )


def split_by_turn(episode: Episode, values: np.ndarray) -> list[np.ndarray]:
    """Split `values` [episode tokens] into one array per turn."""
    return np.split(values, np.cumsum([turn.tokens for turn in episode.turns])[:-1])
