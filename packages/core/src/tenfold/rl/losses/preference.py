"""The DPO loss and its derivative by each episode's total, so that an episode's turns can be trained separately."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass
class PreferenceLoss:
    """The value and the gradient of the DPO loss."""

    loss: float
    accuracy: float  # the fraction of pairs in the right order; a tie counts half
    gradients: np.ndarray  # [episodes]: d loss / d totals


def compute_preference_loss(totals: np.ndarray, pairs: Sequence[tuple[int, int]]) -> PreferenceLoss:
    """Return the mean of -log sigmoid(totals[chosen] - totals[rejected]) over `pairs` of (chosen, rejected)."""
    chosen, rejected = np.array(pairs).T
    margins = totals[chosen] - totals[rejected]
    pair_weights = np.exp(-np.logaddexp(0, margins)) / len(pairs)
    gradients = np.bincount(rejected, pair_weights, len(totals)) - np.bincount(chosen, pair_weights, len(totals))
    accuracy = (np.sign(margins).mean() + 1) / 2
    return PreferenceLoss(float(np.logaddexp(0, -margins).mean()), float(accuracy), gradients)
