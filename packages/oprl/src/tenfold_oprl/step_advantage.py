"""Step-level advantages, which are added to the episode-level advantage."""

from dataclasses import dataclass

import numpy as np

from tenfold.episode import Episode, Group, turns_of
from tenfold.rl.advantage import Advantage, build_returns
from tenfold.rl.estimators import EPSILON
from tenfold.utils.errors import require


def get_environment_rewards(episode: Episode) -> np.ndarray:
    """Return each turn's reward, with the remainder of the episode's reward added to the last turn."""
    rewards = np.array([turn.reward for turn in episode.turns])
    rewards[-1] += episode.reward - rewards.sum()
    return rewards


def split_by_group(groups: list[Group], values: np.ndarray) -> list[np.ndarray]:
    """Split `values` [turns] into one array per group."""
    return np.split(values, np.cumsum([len(turns_of([group])) for group in groups])[:-1])


@dataclass
class StepAdvantage(Advantage):
    """The base of the stages that compute A = A_episode + alpha * A_step."""

    alpha: float = 1.0  # the weight of the step advantage
    rescale: bool = True  # divide step rewards by the batch's maximum magnitude, unless the estimator normalizes

    def __post_init__(self) -> None:
        require(self.alpha >= 0, "advantage.alpha must be 0 or more.")

    def rescale_rewards(self, rewards: np.ndarray) -> np.ndarray:
        """Scale `rewards` to [-1, 1] if `rescale` is set and the estimator is not scale-invariant."""
        if not self.rescale or self.context.estimator.is_scale_invariant:
            return rewards
        return rewards / (np.abs(rewards).max() + EPSILON)

    def add_step_advantages(self, groups: list[Group], rewards: np.ndarray) -> None:
        """Add alpha * A_step to each turn. `rewards` is [turns], and the baseline is over all steps of a group."""
        group_rewards = split_by_group(groups, self.rescale_rewards(rewards))
        advantages = self.context.estimator(
            [build_returns(group, values, values) for group, values in zip(groups, group_rewards, strict=True)]
        )
        for turn, reward, advantage in zip(turns_of(groups), rewards, np.concatenate(advantages), strict=True):
            turn.notes |= {"step reward": float(reward), "step advantage": float(advantage)}
            turn.advantage = (turn.advantage or 0) + self.alpha * float(advantage)
