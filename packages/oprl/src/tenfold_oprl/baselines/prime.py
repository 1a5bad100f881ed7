"""PRIME (Cui et al., 2025): token rewards against a frozen reference, from a model that learns by cross-entropy."""

from dataclasses import dataclass
from itertools import chain
from typing import ClassVar

import numpy as np

from tenfold.episode import Batch, Episode, Group, turns_of
from tenfold.rl.advantage import Advantage
from tenfold.rl.estimators import EPSILON
from tenfold_oprl.baselines.returns import compute_returns_to_go, split_by_turn
from tenfold_oprl.reward_model import RewardModel, sum_episode_rewards


@dataclass
class PRIME(Advantage, RewardModel):
    """Adds per-token returns of the implicit reward, and then updates the reward model on the outcome labels."""

    needs_reference: ClassVar[bool] = True

    def __call__(self, batch: Batch) -> None:
        super().__call__(batch)
        if not (groups := batch.graded_groups):
            return
        episodes, turns = [episode for group in groups for episode in group], turns_of(groups)
        rewards = self.compute_token_rewards(turns, self.context.compute_ref_logprobs(turns))
        self._assign_token_advantages(groups, rewards)

        logits, labels = sum_episode_rewards(episodes, rewards), np.array(list(map(self.is_positive, episodes)))
        margins = np.where(labels, logits, -logits)
        gradients = (np.exp(-np.logaddexp(0, -logits)) - labels) / len(episodes)
        batch.metrics |= {
            "prm/loss": np.logaddexp(0, -margins).mean(),
            "prm/accuracy": (np.sign(margins).mean() + 1) / 2,
        }
        batch.metrics["prm/grad_norm"] = self.update_reward_model(episodes, gradients)

    def _assign_token_advantages(self, groups: list[Group], token_rewards: list[np.ndarray]) -> None:
        """Set each token's return-to-go, with the mean token reward of the group's other episodes as the baseline."""
        turn_rewards = iter(token_rewards)

        def concatenate_rewards(episode: Episode) -> np.ndarray:
            return np.concatenate([next(turn_rewards) for _ in episode.turns])

        rewards_by_group = [[concatenate_rewards(episode) for episode in group] for group in groups]
        scale = max(np.abs(compute_returns_to_go(rewards, 1)).max() for rewards in chain(*rewards_by_group)) + EPSILON
        for group, group_rewards in zip(groups, rewards_by_group, strict=True):
            if len(group) < 2:
                continue
            means = np.array([rewards.mean() for rewards in group_rewards])
            for episode, rewards, mean in zip(group, group_rewards, means, strict=True):
                baseline = (means.sum() - mean) / (len(group) - 1)
                returns = compute_returns_to_go(rewards - baseline, 1) / scale
                for turn, turn_returns in zip(episode.turns, split_by_turn(episode, returns), strict=True):
                    turn.token_advantages = turn_returns
