"""Prefix-tree attention with FlexAttention, which skips the blocks of the mask that are empty."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tenfold.modeling.attention.interface import AttentionBackend
from tenfold.modeling.compilation import compile_function, mark_dynamic
from tenfold.modeling.device import round_up, to_device
from tenfold.types.prefix_tree import PrefixTree

BLOCK_SIZE = 128
# The mask's tensors have at least this many tokens, so that only the queries' shape varies between passes.
MIN_MASK_CAPACITY = 2**15
KERNEL_OPTIONS: Any = {"IS_DIVISIBLE": True, "FORCE_USE_FLEX_ATTENTION": True}


def get_padded_length(token_count: int) -> int:
    """Round up to one of 16 lengths per power of two, so that the allocator and cuBLAS meet few shapes."""
    return round_up(token_count, max(2 * BLOCK_SIZE, 2 ** token_count.bit_length() // 32))


def classify_blocks(ends: np.ndarray, positions: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Return which [query block, key block] pairs need the predicate, and which are fully visible."""
    ends, positions = ends.reshape(-1, BLOCK_SIZE), positions.reshape(-1, BLOCK_SIZE)
    query_starts = np.arange(len(ends))[:, None] * BLOCK_SIZE
    is_earlier = query_starts > query_starts.T
    is_visible = is_earlier & (ends.max(1) > query_starts)
    is_full = is_earlier & (ends.min(1) >= query_starts + BLOCK_SIZE)
    if window:
        is_visible &= positions.min(1)[:, None] - positions.max(1) < window
        is_full &= positions.max(1)[:, None] - positions.min(1) < window
    return (is_visible & ~is_full) | np.eye(len(ends), dtype=bool), is_full


class FlexTreeAttention(AttentionBackend):
    """Each node attends to itself and its ancestors. The pass has `token_count` tokens; padding attends to itself."""

    def __init__(self, tree: PrefixTree, windows: Iterable[int], device: torch.device, compiles_layers: bool) -> None:
        self.compiles_layers = compiles_layers
        self.token_count = count = get_padded_length(len(tree.tokens))
        capacity = max(MIN_MASK_CAPACITY, 2 ** (count - 1).bit_length())
        ends, positions = np.arange(1, capacity + 1, dtype=np.int32), np.zeros(capacity, dtype=np.int32)
        ends[: len(tree.ends)], positions[: len(tree.ends)] = tree.ends, tree.positions
        self.ends, self.positions = to_device(ends, device), to_device(positions, device)
        self.block_lists_by_window = {}
        for window in windows:
            partial, full = classify_blocks(ends[:count], positions[:count], window)
            self.block_lists_by_window[window] = [
                to_device(array, device)
                for selected in (partial, full, partial.T, full.T)  # in the order of BlockMask's arguments
                for array in _list_blocks(selected, capacity // BLOCK_SIZE)
            ]

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        attend: Callable[..., Tensor] = _attend_to_ancestors
        if not torch.compiler.is_compiling():  # uncompiled FlexAttention would materialise all scores
            attend = _get_compiled_attention()
            for tensor in (query, key, value):
                mark_dynamic(tensor, 1)
        return attend(query, key, value, self.ends, self.positions, self.block_lists_by_window[window], scale, window)


def _list_blocks(selected: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's count and indices of selected blocks, with shapes [1, 1, capacity] and [..., capacity]."""
    counts, indices = np.zeros((1, 1, capacity), np.int32), np.zeros((1, 1, capacity, capacity), np.int32)
    counts[..., : len(selected)] = selected.sum(1)
    indices[..., : len(selected), : len(selected)] = np.argsort(~selected, axis=1, kind="stable")
    return counts, indices


def _attend_to_ancestors(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ends: Tensor,
    positions: Tensor,
    block_lists: list[Any],
    scale: float,
    window: int,
) -> Tensor:
    def is_visible(batch: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        visible = (key_index <= query_index) & (query_index < ends[key_index])
        return visible & (positions[query_index] - positions[key_index] < window) if window else visible

    mask_class: Any = BlockMask
    mask = mask_class((query.shape[1], key.shape[1]), *block_lists, (BLOCK_SIZE, BLOCK_SIZE), is_visible)
    output: Any = flex_attention(
        query[None], key[None], value[None], None, mask, scale, enable_gqa=True, kernel_options=KERNEL_OPTIONS
    )
    return output[0].transpose(0, 1)


@cache
def _get_compiled_attention() -> Callable[..., Tensor]:
    return compile_function(_attend_to_ancestors)
