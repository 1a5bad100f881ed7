"""Temperature, legal choices and minimum length as tensors. Sampler and trainer both apply them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tenfold.modeling.device import to_device
from tenfold.types.sampling import TokenIds

EXCLUDED_LOGIT = -1e30  # not -inf, whose product with a probability of 0 is NaN
NO_TOKEN = -1


def deduplicate(token_sets: Sequence[TokenIds]) -> tuple[list[TokenIds], np.ndarray]:
    """Return the distinct sets, and each input's index among them."""
    table: dict[TokenIds, int] = {}
    indices = [table.setdefault(tokens, len(table)) for tokens in token_sets]
    return list(table), np.array(indices)


def pad_token_ids(token_sets: Sequence[TokenIds]) -> np.ndarray:
    """Return a [sets, longest] matrix with at least one column, padded with `NO_TOKEN`."""
    distinct_sets, indices = deduplicate(token_sets)
    padded = np.full((len(distinct_sets), max(1, *map(len, distinct_sets))), NO_TOKEN)
    for row, tokens in zip(padded, distinct_sets, strict=True):
        row[: len(tokens)] = tokens
    return padded[indices]


def ban_tokens(logits: Tensor, banned_ids: Tensor) -> Tensor:
    """Exclude each row's `banned_ids`, a [rows, count] tensor padded with `NO_TOKEN`, in place."""
    penalties = torch.where(banned_ids == NO_TOKEN, 0.0, EXCLUDED_LOGIT).to(logits.dtype)
    return logits.scatter_add_(1, banned_ids.clamp(min=0), penalties)


class AllowedTokens(NamedTuple):
    """The legal tokens of rows that have choices. Only their logits are computed."""

    token_ids: np.ndarray  # [columns], sorted: the union over the rows
    columns: Tensor  # the same, on the device
    is_excluded: Tensor  # [rows, columns]

    @classmethod
    def build(cls, token_sets: Sequence[TokenIds], set_indices: np.ndarray, device: torch.device) -> AllowedTokens:
        """Row i allows `token_sets[set_indices[i]]`."""
        used_sets, set_indices = np.unique(set_indices, return_inverse=True)
        token_ids = np.unique(np.concatenate([token_sets[index] for index in used_sets]))
        is_excluded = np.ones((len(used_sets), len(token_ids)), dtype=bool)
        for row, index in zip(is_excluded, used_sets, strict=True):
            row[np.searchsorted(token_ids, token_sets[index])] = False
        return cls(token_ids, to_device(token_ids, device), to_device(is_excluded[set_indices], device))
