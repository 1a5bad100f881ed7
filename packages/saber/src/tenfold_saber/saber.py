"""Saber: commit the tokens above an adaptive confidence threshold, and remask those whose confidence dropped most."""

from dataclasses import dataclass
from math import nan
from typing import TYPE_CHECKING

from tenfold.utils.errors import require
from tenfold_saber.decoder import Decoder, DecodingStep, select_top_k

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Saber(Decoder):
    """The variant of the authors' LLaDA sampler."""

    least: int = 2  # n: the minimum number of tokens committed per step
    mu: int = 8  # about one in `mu` drafted tokens is remasked
    backtrack: bool = True  # false disables remasking
    threshold: float | None = None  # a fixed threshold instead of tau; with 1, each step drafts `least` tokens

    def __post_init__(self) -> None:
        super().__post_init__()
        require(min(self.least, self.mu) >= 1, "decoder.least and decoder.mu must be at least 1.")
        require(self.threshold is None or 0 <= self.threshold <= 1, "decoder.threshold must be from 0 to 1.")

    def compute_tau(self, step: DecodingStep) -> Tensor:
        """Return each row's mean confidence at commit, [batch, 1]. It is 1 before the first commit."""
        return step.get_memory("at_commit", nan).nanmean(1, keepdim=True).nan_to_num(1.0)

    def select_commits(self, step: DecodingStep) -> Tensor:
        threshold = self.compute_tau(step) if self.threshold is None else self.threshold
        is_confident = step.masked & (step.confidence > threshold)
        drafted = select_top_k(step.confidence, step.masked, is_confident.sum(1).clamp(min=self.least))
        step.memory["at_commit"] = step.confidence.where(
            self.select_confidence_updates(step, drafted), step.get_memory("at_commit", nan)
        )
        return drafted

    def select_confidence_updates(self, step: DecodingStep, drafted: Tensor) -> Tensor:
        """Return a mask of the positions whose confidence at commit is recorded in this step."""
        return drafted

    def count_remasks(self, draft_size: Tensor) -> Tensor:
        """Return k, the number of tokens to remask in each row, before it is capped at `draft_size` - 1."""
        return (-(-draft_size // self.mu)).clamp(min=self.least // 2)

    def compute_remask_scores(self, step: DecodingStep) -> Tensor:
        """Return the confidence drop since the previous step. It is NaN where a new block has just become visible."""
        previous_confidence = step.memory.get("previous", 0 * step.confidence)
        step.memory["previous"] = step.confidence.masked_fill(~step.visible, nan)
        return previous_confidence - step.confidence

    def select_remasks(self, step: DecodingStep, drafted: Tensor) -> Tensor:
        scores, draft_size = self.compute_remask_scores(step), drafted.sum(1)
        committed = step.visible & (drafted | ~step.masked) & ~scores.isnan()
        remask_counts = self.count_remasks(draft_size).minimum(draft_size - 1) if self.backtrack else 0
        return select_top_k(scores, committed, remask_counts)


@dataclass
class PaperSaber(Saber):
    """The variant of the paper's formulas: tau is over the currently committed tokens, and k is rounded down."""

    def compute_tau(self, step: DecodingStep) -> Tensor:
        step.get_memory("at_commit", nan).masked_fill_(step.masked, nan)
        return super().compute_tau(step)

    def count_remasks(self, draft_size: Tensor) -> Tensor:
        return (draft_size // self.mu).clamp(min=1)


@dataclass
class DreamSaber(Saber):
    """The variant of the authors' Dream sampler: tau is over first commits, and the least probable are remasked."""

    def select_confidence_updates(self, step: DecodingStep, drafted: Tensor) -> Tensor:
        return drafted & step.get_memory("at_commit", nan).isnan()

    def count_remasks(self, draft_size: Tensor) -> Tensor:
        return -(-draft_size // self.mu)

    def compute_remask_scores(self, step: DecodingStep) -> Tensor:
        return -step.probabilities.gather(2, step.tokens[..., None])[..., 0]
