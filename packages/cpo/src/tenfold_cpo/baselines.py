"""RFT and DPO on the same groups and rewards as CPO, so with either group-wise or sample-wise scores."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tenfold.episode import Batch, turns_of
from tenfold.rl.advantage import Advantage, build_outcome_returns
from tenfold.rl.loss import Aggregation
from tenfold.rl.losses.likelihood import Likelihood
from tenfold.rl.losses.preference import compute_preference_loss
from tenfold.utils.errors import require


@dataclass
class RFTAdvantage(Advantage):
    """RFT: only each group's best episode reaches the loss."""

    def check(self) -> None:
        require(isinstance(self.context.loss, Likelihood), "advantage=rft needs loss=likelihood.")

    def __call__(self, batch: Batch) -> None:
        for group in batch.graded_groups:
            for turn in max(group, key=lambda episode: episode.reward).turns:
                turn.advantage = 1.0


@dataclass
class DPOAdvantage(Advantage):
    """DPO on each group's best and worst episode. The advantages are chosen to give the DPO loss's gradient."""

    needs_reference: ClassVar[bool] = True

    beta: float = 0.1  # the scale of the log-ratios to the reference model

    def check(self) -> None:
        loss = self.context.loss
        require(self.beta > 0, "advantage.beta must be above 0.")
        require(
            (loss.mean, loss.length) == (Aggregation.constant, 1) and not isinstance(loss, Likelihood),
            "DPO sums over a reply's tokens, so advantage=dpo needs loss=clipped loss.mean=constant loss.length=1.",
        )

    def __call__(self, batch: Batch) -> None:
        groups = [group for group in batch.graded_groups if not build_outcome_returns(group).is_tied]
        episodes = [select(group, key=lambda episode: episode.reward) for group in groups for select in (max, min)]
        if not episodes:
            return
        turns = turns_of([episodes])
        self.context.compute_old_logprobs(turns)
        ref_logprobs = iter(self.context.compute_ref_logprobs(turns))
        log_ratios = [
            sum((turn.old_logprobs - next(ref_logprobs)).sum() for turn in episode.turns) for episode in episodes
        ]
        preference = compute_preference_loss(
            self.beta * np.array(log_ratios), [(2 * pair, 2 * pair + 1) for pair in range(len(groups))]
        )
        for episode, gradient in zip(episodes, preference.gradients, strict=True):
            for turn in episode.turns:
                turn.advantage = float(-self.beta * gradient * len(turns))  # the loss is a mean over turns
        batch.metrics |= {"dpo/loss": preference.loss, "dpo/accuracy": preference.accuracy}
