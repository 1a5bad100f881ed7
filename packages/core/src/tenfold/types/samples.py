"""Training samples, and the per-token values that a model computes for them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tenfold.types.sampling import SamplingParams


@dataclass
class TrainingSample:
    """A response to score or train on. A loss adds its per-sample inputs in a subclass."""

    prompt: list[int]
    response: list[int]
    params: SamplingParams
    images: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def input_ids(self) -> list[int]:
        """The tokens whose hidden states predict the response."""
        return self.prompt + self.response[:-1]


@dataclass
class WeightedSample(TrainingSample):
    """A sample for the `sum_weighted_logprobs` objective."""

    weight: float | np.ndarray  # one value for all response tokens, or one for each


class TokenScores(NamedTuple):
    """The output of a language-model head. Both arrays have shape [response tokens]."""

    logprobs: np.ndarray
    entropy: np.ndarray


class LinearScores(NamedTuple):
    """The output of a `LinearHeadConfig` model for each response token, computed from the tokens before it."""

    outputs: np.ndarray
    states: np.ndarray  # the last hidden states, if the model `keeps_states`
