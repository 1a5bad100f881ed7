"""Baseline decoders, which never remask a token."""

from dataclasses import dataclass
from enum import StrEnum
from math import inf
from typing import TYPE_CHECKING

from tenfold.utils.errors import require
from tenfold_saber.decoder import Decoder, DecodingStep, select_top_k

if TYPE_CHECKING:
    from torch import Tensor


class Rank(StrEnum):
    """The criterion by which `Schedule` orders the masked positions."""

    confidence = "confidence"
    entropy = "entropy"
    margin = "margin"  # between the two most probable tokens
    random = "random"

    def compute_scores(self, step: DecodingStep) -> Tensor:
        """Score each position, [batch, length]. Higher scores are committed first."""
        if self == Rank.entropy:
            return step.probabilities.xlogy(step.probabilities).sum(2)
        if self == Rank.margin:
            return -step.probabilities.topk(2).values.diff()[..., 0]
        return step.noise if self == Rank.random else step.confidence


@dataclass
class Schedule(Decoder):
    """Commits a block's masks evenly over its steps. With `block`, it is semi-autoregressive."""

    rank: Rank = Rank.confidence  # the order in which positions are committed
    tokens: int = 1  # the maximum number of tokens committed per step

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.tokens >= 1, "decoder.tokens must be at least 1.")

    def select_commits(self, step: DecodingStep) -> Tensor:
        masked_counts = step.masked.sum(1)
        remaining_steps = -(-masked_counts // self.tokens)  # ceiling division
        return select_top_k(Rank(self.rank).compute_scores(step), step.masked, -(-masked_counts // remaining_steps))


@dataclass
class Threshold(Decoder):
    """Fast-dLLM's threshold rule (Wu et al., 2025), without its KV cache."""

    threshold: float = 0.9  # commits every token with at least this confidence, and at least one

    def select_commits(self, step: DecodingStep) -> Tensor:
        commit_counts = (step.masked & (step.confidence >= self.threshold)).sum(1)
        return select_top_k(step.confidence, step.masked, commit_counts.clamp(min=1))


@dataclass
class Factor(Decoder):
    """Fast-dLLM's factor rule: commits the j-th most confident token while it has at least 1 - factor / (j + 1)."""

    factor: float = 1.0  # a larger value commits more tokens per step

    def select_commits(self, step: DecodingStep) -> Tensor:
        sorted_confidence = step.confidence.masked_fill(~step.masked, -inf).sort(1, descending=True).values
        ranks = sorted_confidence.new_ones(sorted_confidence.shape[1]).cumsum(0)
        commit_counts = (sorted_confidence >= 1 - self.factor / (ranks + 1)).cumprod(1).sum(1)
        return select_top_k(step.confidence, step.masked, commit_counts.clamp(min=1))
