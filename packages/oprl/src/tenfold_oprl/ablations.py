"""The paper's ablations. Each changes one part of the step-level credit assignment."""

from dataclasses import dataclass

import numpy as np

from tenfold.episode import Batch, Group, turns_of
from tenfold.rl.advantage import build_returns
from tenfold.rl.estimators import Returns
from tenfold_oprl.advantage import ProcessAdvantage
from tenfold_oprl.step_advantage import StepAdvantage, get_environment_rewards, split_by_group


@dataclass
class EnvironmentStepAdvantage(StepAdvantage):
    """Uses the environment's per-turn rewards as step rewards, instead of the reward model's."""

    def __call__(self, batch: Batch) -> None:
        super().__call__(batch)
        if groups := batch.graded_groups:
            rewards = [get_environment_rewards(episode) for group in groups for episode in group]
            self.add_step_advantages(groups, np.concatenate(rewards))


@dataclass
class MergedRewardAdvantage(ProcessAdvantage):
    """Computes a single advantage from each step reward plus its episode's outcome reward."""

    def assign_step_advantages(self, groups: list[Group], token_rewards: list[np.ndarray]) -> None:
        step_rewards = self.alpha * self.rescale_rewards(np.array([rewards.sum() for rewards in token_rewards]))
        outcome_rewards = [episode.reward for group in groups for episode in group for _ in episode.turns]
        merged = step_rewards + outcome_rewards
        shaped = merged + [turn.shaping for turn in turns_of(groups)]
        returns = map(
            build_returns, groups, split_by_group(groups, merged), split_by_group(groups, shaped), strict=True
        )
        advantages = np.concatenate(self.context.estimator(list(returns)))
        for turn, advantage in zip(turns_of(groups), advantages, strict=True):
            turn.advantage = float(advantage)


@dataclass
class TokenLevelAdvantage(ProcessAdvantage):
    """Computes a step advantage per token, with a baseline over all tokens of the group."""

    def assign_step_advantages(self, groups: list[Group], token_rewards: list[np.ndarray]) -> None:
        group_ends = np.cumsum([sum(turn.tokens for turn in turns_of([group])) for group in groups])[:-1]
        group_rewards = np.split(self.rescale_rewards(np.concatenate(token_rewards)), group_ends)
        returns = [Returns(rewards, rewards, np.ones(len(rewards), dtype=int)) for rewards in group_rewards]
        advantages = np.concatenate(self.context.estimator(returns))
        turn_ends = np.cumsum([len(rewards) for rewards in token_rewards])[:-1]
        for turn, turn_advantages in zip(turns_of(groups), np.split(advantages, turn_ends), strict=True):
            turn.token_advantages = self.alpha * turn_advantages
