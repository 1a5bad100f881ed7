"""The decoder interface. Every tensor is [batch, length] over the generated positions, and rows are independent."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING

from tenfold.utils.errors import require

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class DecodingStep:
    """The model's predictions and the decoding state after one forward pass."""

    probabilities: Tensor  # [batch, length, vocabulary]
    confidence: Tensor  # the probability of each position's candidate token, also at committed positions
    tokens: Tensor  # the committed token, or else the candidate
    visible: Tensor  # true up to the end of the current block
    masked: Tensor  # true at visible positions that are not committed
    noise: Tensor  # uniform, from each row's own seed
    memory: dict[str, Tensor]  # the decoder's state between steps; finished rows are removed from it

    def get_memory(self, name: str, initial_value: float) -> Tensor:
        """Return `memory[name]`, which is filled with `initial_value` on first use."""
        return self.memory.setdefault(name, self.confidence.new_full(self.confidence.shape, initial_value))


def select_top_k(scores: Tensor, eligible: Tensor, count: Tensor | int) -> Tensor:
    """Return a mask of each row's `count` highest eligible scores. Ties go to the lowest position."""
    order = scores.masked_fill(~eligible, -inf).argsort(dim=1, descending=True, stable=True)
    return eligible & (order.argsort(dim=1) < (count if isinstance(count, int) else count[:, None]))


@dataclass
class Decoder(ABC):
    """Decides at each step which positions to commit, and which to remask."""

    block: int | None = None  # the block size of semi-autoregressive decoding; by default the whole length

    def __post_init__(self) -> None:
        require(self.block is None or self.block >= 1, "decoder.block must be at least 1.")

    @abstractmethod
    def select_commits(self, step: DecodingStep) -> Tensor:
        """Return a mask of the masked positions to commit, with at least one in each row."""

    def select_remasks(self, step: DecodingStep, drafted: Tensor) -> Tensor:
        """Return a mask of the committed positions to remask: fewer than `drafted`, so that decoding terminates."""
        return drafted.new_zeros(drafted.shape)
