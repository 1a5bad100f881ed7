"""Stage 4: an advantage for each turn."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tenfold.episode import Batch, Group, turns_of
from tenfold.rl.estimators import Estimator, Returns
from tenfold.rl.loss import Loss
from tenfold.rl.stage import Stage, StageContext


@dataclass
class AdvantageContext(StageContext):
    """Adds the estimator, and the loss that will consume the advantages."""

    estimator: Estimator
    loss: Loss


@dataclass
class Advantage(Stage[AdvantageContext]):
    """Gives every turn its episode's advantage, from the configured `estimator`."""

    def __call__(self, batch: Batch) -> None:
        groups = batch.graded_groups
        advantages = self.context.estimator([build_outcome_returns(group) for group in groups])
        for group, group_advantages in zip(groups, advantages, strict=True):
            for turn, advantage in zip(turns_of([group]), group_advantages, strict=True):
                turn.advantage = float(advantage)


def build_returns(group: Group, population: ArrayLike, values: ArrayLike) -> Returns:
    """Return an estimator's input, with a baseline from `population` and one of `values` for each turn."""
    token_counts = [turn.tokens for turn in turns_of([group])]
    return Returns(np.array(population, dtype=float), np.array(values, dtype=float), np.array(token_counts))


def build_outcome_returns(group: Group) -> Returns:
    """Give each turn its episode's reward. An episode counts once in the baseline, however many turns it has."""
    values = [episode.reward + turn.shaping for episode in group for turn in episode.turns]
    return build_returns(group, [episode.reward for episode in group], values)
