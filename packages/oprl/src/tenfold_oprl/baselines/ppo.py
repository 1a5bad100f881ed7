"""PPO with a critic: generalised advantage estimation over the tokens of a whole episode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from tenfold.episode import Batch, Episode, turns_of
from tenfold.rl.advantage import AdvantageContext
from tenfold.rl.config import RLConfig
from tenfold.rl.estimators import EPSILON
from tenfold.rl.stage import Stage
from tenfold.types.model import LinearHeadConfig
from tenfold.types.samples import WeightedSample
from tenfold.types.training import ModelSpecs, expand_per_token
from tenfold.utils.errors import require
from tenfold_oprl.baselines.returns import compute_returns_to_go, split_by_turn
from tenfold_oprl.step_advantage import get_environment_rewards

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class ValueSample(WeightedSample):
    """A training sample for the critic."""

    targets: np.ndarray  # [response tokens]


def compute_value_loss(samples: Sequence[ValueSample], outputs: Tensor, states: Tensor) -> Tensor:
    """Return half the weighted squared error of the value head's `outputs` [tokens, 1]."""
    errors = outputs[:, 0] - expand_per_token(samples, [sample.targets for sample in samples], outputs)
    return (expand_per_token(samples, [sample.weight for sample in samples], outputs) * errors.square()).sum() / 2


@dataclass
class CriticAdvantage(Stage[AdvantageContext]):
    """Computes whitened GAE advantages from a learned critic. It ignores groups and the `estimator`."""

    gamma: float = 1.0  # the discount factor
    lam: float = 1.0  # GAE's lambda
    lr_factor: float = 10.0  # the critic's learning rate, as a multiple of `train.lr`

    def __post_init__(self) -> None:
        require(0 <= self.gamma <= 1 and 0 <= self.lam <= 1, "advantage.gamma and advantage.lam must be from 0 to 1.")
        require(self.lr_factor > 0, "advantage.lr_factor must be above 0.")

    def models(self, config: RLConfig) -> ModelSpecs:
        train_config = replace(config.train, lr=config.train.lr * self.lr_factor)
        return {"critic": (LinearHeadConfig.from_model_config(config.model), train_config)}

    def __call__(self, batch: Batch) -> None:
        episodes = [episode for group in batch.graded_groups for episode in group]
        if not (turns := turns_of([episodes])):
            return
        results = iter(self.context.trainers["critic"].compute_logprobs([turn.get_sample() for turn in turns]))
        values = [np.concatenate([next(results).outputs[:, 0] for _ in episode.turns]) for episode in episodes]
        advantages = list(map(self._compute_gae, episodes, values, strict=True))
        all_advantages = np.concatenate(advantages)
        mean, std = all_advantages.mean(), all_advantages.std() + EPSILON
        samples = []
        for episode, episode_advantages, episode_values in zip(episodes, advantages, values, strict=True):
            turn_advantages = split_by_turn(episode, (episode_advantages - mean) / std)
            turn_targets = split_by_turn(episode, episode_advantages + episode_values)
            for turn, whitened, targets in zip(episode.turns, turn_advantages, turn_targets, strict=True):
                turn.advantage = float(whitened.mean())
                turn.token_advantages = whitened - whitened.mean()
                samples.append(ValueSample(**vars(turn.get_sample()), weight=0.0, targets=targets))
        batch.metrics["critic/loss"] = self._update_critic(samples)
        batch.metrics["critic/value"] = float(np.concatenate(values).mean())

    def _update_critic(self, samples: list[ValueSample]) -> float:
        """Take one optimizer step per mini-batch, and return the mean loss."""
        minibatch_size = self.context.config.train.minibatch_size or len(samples)
        losses = []
        for start in range(0, len(samples), minibatch_size):
            minibatch = samples[start : start + minibatch_size]
            weight = 1 / sum(len(sample.response) for sample in minibatch)
            weighted_samples = [replace(sample, weight=weight) for sample in minibatch]
            losses.append(self.context.trainers["critic"].train_step(weighted_samples, compute_value_loss).loss)
        return float(np.mean(losses))

    def _compute_gae(self, episode: Episode, values: np.ndarray) -> np.ndarray:
        """Return advantages with the shape of `values`, [episode tokens]. A turn's reward is on its last token."""
        rewards = np.zeros(len(values))
        last_token_indices = np.cumsum([turn.tokens for turn in episode.turns]) - 1
        rewards[last_token_indices] = get_environment_rewards(episode) + [turn.shaping for turn in episode.turns]
        td_errors = rewards + self.gamma * np.append(values[1:], np.zeros(1)) - values
        return compute_returns_to_go(td_errors, self.gamma * self.lam)
