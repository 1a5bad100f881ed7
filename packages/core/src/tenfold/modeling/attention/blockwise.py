"""Prefix-tree attention in dense blocks, each over its ancestors only. It runs on any device, without compilation."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tenfold.modeling.attention.interface import AttentionBackend
from tenfold.modeling.cpu.attention import compute_attention
from tenfold.modeling.device import round_up, to_device
from tenfold.types.prefix_tree import PrefixTree

# Queries in a block. Small blocks skip most masked pairs; a GPU needs large ones for occupancy.
BLOCK_SIZE = {"cpu": 64, "cuda": 1024}
BATCH_BLOCKS = 16  # one call computes up to this many times BLOCK_SIZE squared query-key pairs
KEY_MULTIPLE = 16  # oneDNN compiles a kernel for each shape, and is fastest on multiples of this

type NodeIndices = tuple[np.ndarray, np.ndarray]  # of queries and of keys


def _iterate_blocks(tree: PrefixTree, queries: np.ndarray, min_size: int) -> Iterator[NodeIndices]:
    """Yield runs of query nodes, each with the nodes that any of them attends to."""
    start = 0
    while start < len(queries):
        # Each block copies its ancestors' keys, so deep blocks are larger to keep the copies few.
        block = queries[start : start + max(min_size, int(tree.positions[queries[start]]) // 8)]
        nodes = np.arange(block[-1] + 1)
        yield block, nodes[block[np.searchsorted(block, nodes)] < tree.ends[nodes]]
        start += len(block)


def _batch_blocks(blocks: Iterator[NodeIndices], max_pairs: int) -> Iterator[NodeIndices]:
    """Stack adjacent blocks into [blocks, queries] and [blocks, keys] matrices. Keys are padded with -1."""

    def stack_batch() -> NodeIndices:
        padded_keys = np.full((len(batch), width), -1)
        for row, (_, block_keys) in zip(padded_keys, batch, strict=True):
            row[: len(block_keys)] = block_keys
        return np.stack([block for block, _ in batch]), padded_keys

    batch: list[NodeIndices] = []
    width = 0
    for block, keys in blocks:
        block_width = round_up(len(keys), KEY_MULTIPLE)
        pair_count = (len(batch) + 1) * len(block) * max(width, block_width)
        if batch and (len(block) != len(batch[0][0]) or pair_count > max_pairs):
            yield stack_batch()
            batch, width = [], 0
        batch.append((block, keys))
        width = max(width, block_width)
    yield stack_batch()


class BlockwiseTreeAttention(AttentionBackend):
    """Each node attends to itself and its ancestors.

    `queries` are the nodes in this pass (by default all). `key_indices` gives each node's index in the key and value
    tensors that `attend` receives (by default the node's index).
    """

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        queries: np.ndarray | None = None,
        key_indices: np.ndarray | None = None,
    ) -> None:
        self.tree, self.device = tree, device
        queries = np.arange(len(tree.tokens)) if queries is None else queries
        size = BLOCK_SIZE[device.type]
        self.batches = list(_batch_blocks(_iterate_blocks(tree, queries, size), BATCH_BLOCKS * size**2))
        key_nodes = np.concatenate([keys.ravel() for _, keys in self.batches]).clip(min=0)
        self.key_indices = to_device(key_nodes if key_indices is None else key_indices[key_nodes], device)
        self.query_counts = [blocks.size for blocks, _ in self.batches]
        self.key_counts = [keys.size for _, keys in self.batches]
        self._masks_by_window: dict[int, list[Tensor]] = {}

    def _build_mask(self, blocks: np.ndarray, keys: np.ndarray, window: int, dtype: torch.dtype) -> Tensor:
        """Return the additive [blocks, 1, queries, keys] mask."""

        def as_column(values: np.ndarray) -> Tensor:
            return to_device(values, self.device)[:, None, :, None]

        def as_row(values: np.ndarray) -> Tensor:
            return as_column(values).mT

        key_ends = np.where(keys < 0, 0, self.tree.ends[keys])
        visible = (as_row(keys) <= as_column(blocks)) & (as_column(blocks) < as_row(key_ends))
        if window:
            visible &= as_column(self.tree.positions[blocks]) - as_row(self.tree.positions[keys]) < window
        dtype = torch.float32 if self.device.type == "cpu" else dtype
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        kv_heads, group_size = len(key), len(query) // len(key)
        if window not in self._masks_by_window:
            self._masks_by_window[window] = [
                self._build_mask(*batch, window, query.dtype).repeat(1, 1, group_size, 1) for batch in self.batches
            ]
        # One gather and one split for all batches: their gradients are then one scatter and one concatenation.
        batches = zip(
            query.split(self.query_counts, dim=1),
            key.transpose(0, 1).index_select(0, self.key_indices).split(self.key_counts),
            value.transpose(0, 1).index_select(0, self.key_indices).split(self.key_counts),
            self._masks_by_window[window],
            strict=True,
        )
        outputs = []
        for queries, keys, values, mask in batches:
            block_count, head_dim = len(mask), query.shape[-1]
            # Query heads that share a KV head become extra query rows, so no key is repeated.
            folded = queries.unflatten(1, (block_count, -1)).transpose(0, 1)
            keys, values = (tensor.unflatten(0, (block_count, -1)).transpose(1, 2) for tensor in (keys, values))
            output = compute_attention(folded.reshape(block_count, kv_heads, -1, head_dim), keys, values, mask, scale)
            outputs.append(output.reshape(block_count, len(query), -1, output.shape[-1]).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)
