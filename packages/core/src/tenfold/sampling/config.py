"""The sampling settings that configs expose. A sampler turns them into each request's `SamplingParams`."""

from dataclasses import dataclass
from math import inf

from tenfold.types.sampling import SamplingParams
from tenfold.utils.errors import require


@dataclass(kw_only=True)
class LengthConfig:
    """The limits on a completion's length."""

    min_tokens: int = SamplingParams.min_tokens  # end tokens are excluded before this many
    max_tokens: int = SamplingParams.max_tokens  # a completion is truncated at this many


@dataclass(kw_only=True)
class TruncationConfig:
    """The truncation of the next-token distribution."""

    top_p: float = SamplingParams.top_p  # nucleus sampling; 1 keeps every token
    top_k: int = SamplingParams.top_k  # keeps this many of the likeliest tokens; 0 keeps every token


@dataclass
class SamplingConfig(LengthConfig, TruncationConfig):
    """All settings of one completion."""

    temperature: float = SamplingParams.temperature  # 0 is greedy

    def __post_init__(self) -> None:
        require(0 <= self.temperature < inf, "A sampling temperature must be 0 or more.")
        require(0 < self.top_p <= 1 and self.top_k >= 0, "top_p must be in (0, 1], and top_k 0 or more.")
        require(self.max_tokens > 0, "sampling.max_tokens must be at least 1.")
        require(0 <= self.min_tokens <= self.max_tokens, "sampling.min_tokens must be from 0 to sampling.max_tokens.")
