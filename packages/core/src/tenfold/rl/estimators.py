"""Estimators turn the returns within each group into advantages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tenfold.utils.errors import require

EPSILON = 1e-6


@dataclass
class Returns:
    """One group's returns."""

    population: np.ndarray  # the returns that define the baseline, such as one per episode
    values: np.ndarray  # [turns]
    tokens: np.ndarray  # [turns], the length of each completion

    def compute_std(self, ddof: int = 1) -> float:
        """Return the standard deviation of `population`."""
        # Subtracting one return first makes the result exactly 0 for equal returns, however large they are.
        return float((self.population - self.population[0]).std(ddof=ddof)) if len(self.population) > 1 else 0.0

    @property
    def is_tied(self) -> bool:
        return self.compute_std() < EPSILON

    @property
    def centered(self) -> np.ndarray:
        """In a tied group this is exactly 0, apart from any shaping."""
        centered = self.values - self.population.mean()
        return np.where(np.isin(self.values, self.population), 0.0, centered) if self.is_tied else centered


class Estimator(ABC):
    """An option of the `estimator` config group."""

    is_scale_invariant: ClassVar[bool]  # whether the advantages are independent of the scale of the returns

    @abstractmethod
    def __call__(self, groups: Sequence[Returns]) -> list[np.ndarray]:
        """Return a [turns] array of advantages for each group."""


@dataclass
class GRPO(Estimator):
    """(return - group mean) / group std. A tied group gets 0, so shaping alone is never divided by a tiny std."""

    is_scale_invariant: ClassVar[bool] = True

    ddof: int = 1  # the variance divides by n - ddof

    def __post_init__(self) -> None:
        require(self.ddof in (0, 1), "estimator.ddof must be 0 or 1.")

    def __call__(self, groups: Sequence[Returns]) -> list[np.ndarray]:
        return [
            np.zeros(len(group.values)) if group.is_tied else group.centered / (group.compute_std(self.ddof) + EPSILON)
            for group in groups
        ]


@dataclass
class GroupMean(Estimator):
    """return - group mean: GRPO without the division by the std, as in Dr. GRPO."""

    is_scale_invariant: ClassVar[bool] = False

    def __call__(self, groups: Sequence[Returns]) -> list[np.ndarray]:
        return [group.centered for group in groups]


@dataclass
class RLOO(Estimator):
    """return - the mean of the group's other returns."""

    is_scale_invariant: ClassVar[bool] = False

    def __call__(self, groups: Sequence[Returns]) -> list[np.ndarray]:
        sizes = [len(group.population) for group in groups]
        return [group.centered * (n / (n - 1) if n > 1 else 0) for group, n in zip(groups, sizes, strict=True)]


@dataclass
class ReinforcePlusPlus(Estimator):
    """return - group mean, then whitened over all response tokens of the batch. A tied group stays at 0."""

    is_scale_invariant: ClassVar[bool] = True

    def __call__(self, groups: Sequence[Returns]) -> list[np.ndarray]:
        if all(group.is_tied for group in groups):
            return [np.zeros(len(group.values)) for group in groups]
        tokens = np.concatenate([np.repeat(group.centered, group.tokens) for group in groups])
        mean, std = tokens.mean(), tokens.std(ddof=1) + EPSILON
        return [(group.centered - (0 if group.is_tied else mean)) / std for group in groups]
