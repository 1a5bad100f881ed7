"""GiGPO (Feng et al., 2025): steps of a group that start from the same state are compared by their returns."""

from dataclasses import dataclass

import numpy as np

from tenfold.episode import Batch, Turn
from tenfold.rl.advantage import Advantage
from tenfold.rl.estimators import Returns
from tenfold.utils.errors import require
from tenfold_oprl.baselines.returns import compute_returns_to_go
from tenfold_oprl.step_advantage import get_environment_rewards


@dataclass
class GiGPO(Advantage):
    """Adds a step advantage within each anchor group: the steps of one group that share an environment state."""

    gamma: float = 0.95  # the discount factor
    omega: float = 1.0  # the weight of the step advantage

    def __post_init__(self) -> None:
        require(
            0 <= self.gamma <= 1 and self.omega >= 0,
            "advantage.gamma must be from 0 to 1, and advantage.omega 0 or more.",
        )

    def __call__(self, batch: Batch) -> None:
        super().__call__(batch)
        anchor_groups: dict[tuple[int, object], list[tuple[Turn, float]]] = {}
        for group_index, group in enumerate(batch.graded_groups):
            for episode in group:
                step_returns = compute_returns_to_go(get_environment_rewards(episode), self.gamma)
                for turn, step_return in zip(episode.turns, step_returns, strict=True):
                    anchor_groups.setdefault((group_index, turn.state), []).append((turn, step_return))
        returns = []
        for steps in anchor_groups.values():
            values = np.array([step_return for _, step_return in steps])
            returns.append(Returns(values, values, np.array([turn.tokens for turn, _ in steps])))
        for steps, advantages in zip(anchor_groups.values(), self.context.estimator(returns), strict=True):
            for (turn, _), advantage in zip(steps, advantages, strict=True):
                turn.notes["step advantage"] = float(advantage)
                turn.advantage = (turn.advantage or 0) + self.omega * float(advantage)
        if anchor_groups:
            batch.metrics["gigpo/steps_of_a_state"] = float(np.mean(list(map(len, anchor_groups.values()))))
