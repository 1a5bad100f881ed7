"""OPRL's advantage: A = A_episode + alpha * A_step, with step rewards from a reward model that is trained online."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from tenfold.episode import Batch, Group, turns_of
from tenfold.rl.losses.preference import compute_preference_loss
from tenfold_oprl.reward_model import RewardModel, sum_episode_rewards
from tenfold_oprl.step_advantage import StepAdvantage


@dataclass
class ProcessAdvantage(StepAdvantage, RewardModel):
    """Adds step advantages from the implicit process reward model, and then updates that model with the DPO loss."""

    def __post_init__(self) -> None:
        StepAdvantage.__post_init__(self)
        RewardModel.__post_init__(self)

    def __call__(self, batch: Batch) -> None:
        super().__call__(batch)  # A_episode
        groups = batch.graded_groups
        if not groups:
            return
        episodes = [episode for group in groups for episode in group]
        turns = turns_of(groups)
        self.context.compute_old_logprobs(turns)
        # The rewards come from the reward model before this step's update.
        token_rewards = self.compute_token_rewards(turns, [turn.old_logprobs for turn in turns])
        self.assign_step_advantages(groups, token_rewards)

        pairs = self._build_preference_pairs(groups)
        mean_abs_reward = np.mean([abs(rewards.sum()) for rewards in token_rewards])
        batch.metrics |= {"prm/pairs": len(pairs), "prm/step_reward": float(mean_abs_reward)}
        if pairs:
            # The model has not yet trained on these episodes, so both metrics are on held-out pairs.
            preference = compute_preference_loss(sum_episode_rewards(episodes, token_rewards), pairs)
            batch.metrics |= {"prm/loss": preference.loss, "prm/accuracy": preference.accuracy}
            batch.metrics["prm/grad_norm"] = self.update_reward_model(episodes, preference.gradients)

    def assign_step_advantages(self, groups: list[Group], token_rewards: list[np.ndarray]) -> None:
        """Add each turn's step advantage. Its step reward is the sum of its entry in `token_rewards`."""
        self.add_step_advantages(groups, np.array([rewards.sum() for rewards in token_rewards]))

    def _build_preference_pairs(self, groups: list[Group]) -> list[tuple[int, int]]:
        """Return every (positive, negative) pair within each group, as indices into the batch's graded episodes."""
        pairs: list[tuple[int, int]] = []
        start = 0
        for group in groups:
            is_positive = np.array(list(map(self.is_positive, group)))
            pairs += product(start + np.flatnonzero(is_positive), start + np.flatnonzero(~is_positive))
            start += len(group)
        return pairs
