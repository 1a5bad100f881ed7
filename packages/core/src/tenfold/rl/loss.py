"""Stage 5: the loss. It runs on the workers, on one micro-batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

import numpy as np

from tenfold.episode import Turn, TurnSource
from tenfold.rl.losses.kl import LOG_RATIO_LIMIT, estimate_kl
from tenfold.types.samples import TrainingSample
from tenfold.types.training import expand_per_token
from tenfold.utils.errors import require

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class PolicySample(TrainingSample):
    """A turn as the loss receives it. The arrays have shape [response tokens]."""

    advantage: float | np.ndarray  # one value for all tokens, or one for each
    weight: float  # of each of its tokens in the mini-batch's mean
    old_logprobs: np.ndarray | None = None  # the policy's, before this step; None while the policy has not changed
    rollout_logprobs: np.ndarray | None = None  # the sampler's; None unless `source` is the policy
    ref_logprobs: np.ndarray | None = None  # the starting model's; None without `loss.kl`
    source: TurnSource = TurnSource.policy


class Aggregation(StrEnum):
    """How per-token losses are averaged over a mini-batch."""

    token = "token"  # over all tokens
    turn = "turn"  # over each turn's tokens, then over the turns
    constant = "constant"  # each turn's sum divided by `loss.length`, then over the turns


class RatioLevel(StrEnum):
    """The unit that has one importance ratio."""

    token = "token"
    turn = "turn"  # exp(the mean log-ratio of the turn's tokens)


@dataclass
class Loss:
    """PPO's clipped objective, with optional KL and entropy terms."""

    clip: float | None = 0.2  # the ratio is clipped to [1 - clip, 1 + clip]; null is no clipping
    clip_high: float | None = None  # replaces `clip` in the upper bound
    dual_clip: float | None = 3.0  # bounds the ratio where the advantage is negative
    ratio: RatioLevel = RatioLevel.token  # the unit that has one importance ratio
    mean: Aggregation = Aggregation.token  # how token losses are averaged
    length: int | None = None  # the constant of `mean=constant`; by default sampling.max_tokens
    kl: float = 0.0  # coefficient of the KL divergence from the starting model
    entropy: float = 0.0  # coefficient of the entropy bonus
    # Weights tokens by min(trainer / sampler probability, this). By default 2 with vLLM or staleness, else off.
    correction_cap: float | None = None

    def __post_init__(self) -> None:
        for key, minimum in {"clip": 0, "clip_high": 0, "dual_clip": 1, "length": 0, "correction_cap": 0}.items():
            require(getattr(self, key) is None or getattr(self, key) > minimum, f"loss.{key} must be above {minimum}.")
        require(self.kl >= 0, "loss.kl must be 0 or more.")

    def create_samples(self, turns: Sequence[Turn], max_tokens: int) -> list[PolicySample]:
        """Convert one mini-batch, in the driver. No later split into micro-batches can change the weights."""
        weights = self.compute_weights(np.array([turn.tokens for turn in turns]), max_tokens)
        return [
            PolicySample(
                **vars(turn.get_sample()),
                advantage=(turn.advantage or 0.0) + (0.0 if turn.token_advantages is None else turn.token_advantages),
                weight=weight,
                rollout_logprobs=turn.rollout_logprobs,
                source=turn.source,
            )
            for turn, weight in zip(turns, weights, strict=True)
        ]

    def compute_weights(self, lengths: np.ndarray, max_tokens: int) -> np.ndarray:
        """Return the [turns] weight of each token of a mini-batch's turns, which have these `lengths`."""
        if self.mean == Aggregation.token:
            return np.full(len(lengths), 1 / lengths.sum())
        divisors = lengths if self.mean == Aggregation.turn else np.full(len(lengths), self.length or max_tokens)
        return 1 / (divisors * len(lengths))

    def has_gradient(self, sample: PolicySample) -> bool:
        """Return False for a sample whose forward and backward passes can be skipped."""
        return bool(np.any(sample.advantage) or self.kl or self.entropy)

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        clip_high = self.clip_high or self.clip
        low = 1 - self.clip if self.clip else 0.0
        high = 1 + clip_high if clip_high else np.inf
        return low, high

    def __call__(self, samples: Sequence[PolicySample], logprobs: Tensor, entropy: Tensor) -> Tensor:
        """Return this micro-batch's part of the loss. Both tensors are [response tokens of all samples]."""
        if samples[0].old_logprobs is None:
            old_logprobs = logprobs.detach()
        else:
            old_logprobs = expand_per_token(samples, [sample.old_logprobs for sample in samples], logprobs)
        loss = self.compute_policy_loss(samples, logprobs, old_logprobs)
        if self.kl:
            ref_logprobs = expand_per_token(samples, [sample.ref_logprobs for sample in samples], logprobs)
            loss = loss + self.kl * estimate_kl(ref_logprobs - logprobs)
        loss = loss * expand_per_token(samples, [sample.weight for sample in samples], logprobs)
        if self.entropy:
            entropy_weights = [self.entropy * self.get_entropy_weight(sample) for sample in samples]
            loss = loss - entropy * expand_per_token(samples, entropy_weights, entropy)
        return loss.sum()

    def get_entropy_weight(self, sample: PolicySample) -> float:
        """Return the weight of each of the sample's tokens in the mean entropy."""
        return sample.weight

    def compute_policy_loss(self, samples: Sequence[PolicySample], logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        """Return the unweighted loss of each token. A method with another objective overrides this."""
        advantage = expand_per_token(samples, [sample.advantage for sample in samples], logprobs)
        log_ratio = logprobs - old_logprobs
        if self.ratio == RatioLevel.turn:
            sample_indices = expand_per_token(samples, range(len(samples)), logprobs).long()
            lengths = logprobs.new_tensor([len(sample.response) for sample in samples])
            sums = lengths.new_zeros(len(samples)).index_add(0, sample_indices, log_ratio)
            log_ratio = (sums / lengths)[sample_indices]
        ratio = log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()
        low, high = self.ratio_bounds
        clipped_ratio = ratio.clamp(max=high).where(advantage >= 0, ratio.clamp(low, self.dual_clip))
        loss = -clipped_ratio * advantage
        if self.correction_cap:
            rollout_logprobs = expand_per_token(samples, list(map(get_rollout_logprobs, samples)), logprobs)
            loss = loss * (old_logprobs - rollout_logprobs).exp().nan_to_num(nan=1.0).clamp(max=self.correction_cap)
        return loss


def get_rollout_logprobs(sample: PolicySample) -> np.ndarray | float:
    """Return the sampler's log-probs, or NaN if the sample has none."""
    return np.nan if sample.rollout_logprobs is None else sample.rollout_logprobs
