"""Attention over contiguous copies of the KV cache, with matrix products only. This is the CPU's inference path."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tenfold.modeling.attention.blockwise import BlockwiseTreeAttention
from tenfold.modeling.attention.kv_cache import DecodeAttention, KVCache, PrefillAttention, PrefillSpan
from tenfold.modeling.attention.length_buckets import LengthBucket, split_into_buckets
from tenfold.modeling.device import to_device
from tenfold.types.prefix_tree import PrefixTree


class GatheredPrefillAttention(PrefillAttention):
    """Prefill attention that gathers each sequence's keys and values from the KV cache."""

    def __init__(self, cache: KVCache, spans: Sequence[PrefillSpan]) -> None:
        tree = PrefixTree([span.block_table.tolist() for span in spans])  # its tokens are block ids
        nodes = np.concatenate([path[span.start :] for span, path in zip(spans, tree.paths, strict=True)])
        self.cache, self.token_order = cache, np.argsort(nodes)
        queries = nodes[self.token_order]
        self.new_blocks = to_device(tree.tokens[queries], cache.device)
        self.tree_attention = BlockwiseTreeAttention(tree, cache.device, queries, key_indices=tree.tokens)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        self.cache.write(module.layer_idx, self.new_blocks, key, value)
        keys, values = (pool.transpose(0, 1) for pool in self.cache.layers[module.layer_idx])
        return self.tree_attention.attend(module, query, keys, values, scale, window)


class GatheredDecodeAttention(DecodeAttention):
    """Reads a group's shared prefix once for all its rows. The passes must have their rows in `row_order`.

    Row i has `cached_counts[i]` tokens in the cache; the rest of its block table is for the new tokens.
    """

    def __init__(self, cache: KVCache, block_tables: Sequence[np.ndarray], cached_counts: Sequence[int]) -> None:
        tables = [np.split(table, [count]) for table, count in zip(block_tables, cached_counts, strict=True)]
        key_width = cache.specs[0].kv_heads * cache.specs[0].key_dim
        buckets = split_into_buckets([cached.tolist() for cached, _ in tables], cache.device.type, key_width)
        max_steps = max(len(new) for _, new in tables)
        self.row_order = np.concatenate([bucket.rows for bucket in buckets]).tolist()
        self.buckets = [_BucketAttention(cache, [tables[row] for row in b.rows], b, max_steps) for b in buckets]
        self.bucket_sizes = [len(bucket.rows) for bucket in buckets]
        self.step = 0

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        queries = (query.float() * scale).unflatten(0, (len(key), -1)).transpose(1, 2)
        if len(self.buckets) == 1:
            return self.buckets[0].attend(module.layer_idx, queries, key, value, window, self.step)
        inputs = (tensor.split_with_sizes(self.bucket_sizes, 1) for tensor in (queries, key, value))
        return torch.cat(
            [
                bucket.attend(module.layer_idx, bucket_queries, bucket_key, bucket_value, window, self.step)
                for bucket, bucket_queries, bucket_key, bucket_value in zip(self.buckets, *inputs, strict=True)
            ]
        )

    def end_step(self) -> None:
        self.step += 1

    def flush(self) -> None:
        for bucket in self.buckets:
            bucket.flush(self.step)


def _pad_rows(rows: Sequence[np.ndarray], device: torch.device, extra_columns: int = 0) -> tuple[Tensor, Tensor]:
    """Return the rows as a matrix and the mask of its valid entries."""
    lengths, values = np.array([len(row) for row in rows]), np.concatenate(rows)
    is_valid = np.arange(lengths.max() + extra_columns) < lengths[:, None]
    matrix = np.zeros(is_valid.shape, dtype=np.int64)
    matrix[is_valid] = values
    return to_device(matrix, device), to_device(is_valid, device)


class _BucketAttention:
    """Its tensors keep their shapes over the steps, because oneDNN compiles a kernel for each shape."""

    def __init__(
        self, cache: KVCache, tables: Sequence[list[np.ndarray]], bucket: LengthBucket, max_steps: int
    ) -> None:
        self.cache, device, row_count = cache, cache.device, len(tables)
        cached, self.new_blocks = zip(*tables, strict=True)
        group_sizes = np.diff(bucket.group_starts, append=row_count)
        prefix_lengths = np.repeat(bucket.prefix_lengths, group_sizes)
        prefixes = [cached[row][: prefix_lengths[row]] for row in bucket.group_starts]
        suffixes = [blocks[length:] for blocks, length in zip(cached, prefix_lengths, strict=True)]
        prefix_blocks, is_prefix = _pad_rows(prefixes, device)
        suffix_blocks, is_suffix = _pad_rows(suffixes, device, max_steps)
        # Padding must name a written block: uninitialised memory can hold NaN, which no mask removes.
        self.prefix_blocks = prefix_blocks.where(is_prefix, int(cached[0][0]))
        self.suffix_blocks = suffix_blocks.where(is_suffix, int(cached[0][0]))
        self.suffix_length = suffix_blocks.shape[1] - max_steps  # the new tokens follow this column
        # Groups are padded to one size: `pad_indices` lists each one's rows, and `unpad_indices` inverts that.
        group_rows, is_member = _pad_rows(np.split(np.arange(row_count), bucket.group_starts[1:]), device)
        self.pad_indices, self.unpad_indices = group_rows.flatten(), is_member.flatten().nonzero()[:, 0]
        self.has_equal_groups = bool((group_sizes == group_sizes[0]).all())

        def as_column(values: Sequence[int] | np.ndarray) -> Tensor:
            return to_device(values, device)[:, None]

        def arange_rows(length: int) -> Tensor:
            return torch.arange(length, device=device).expand(row_count, -1)

        is_prefix = is_prefix.repeat_interleave(to_device(group_sizes, device), dim=0)
        suffix_positions = as_column(prefix_lengths) + arange_rows(self.suffix_length)
        cached_steps = torch.cat([arange_rows(is_prefix.shape[1]), suffix_positions], 1) - as_column(
            [*map(len, cached)]
        )
        cached_steps.masked_fill_(~torch.cat([is_prefix, is_suffix[:, :-max_steps]], 1), max_steps)
        # The step at which each key is written: negative for a cached key, and never reached for padding.
        self.key_steps = torch.cat([cached_steps, arange_rows(max_steps)], 1)
        self._copies_by_layer: dict[int, list[Tensor]] = {}
        self._mask_by_window: dict[int, tuple[int, Tensor]] = {}

    def _gather(self, layer_index: int) -> list[Tensor]:
        """Return prefix keys, suffix keys, prefix values and suffix values: [heads x groups or rows, tokens, dim]."""
        key_dtype = None if self.cache.device.type == "cpu" else torch.float32  # a CPU upcasts within its cache
        copies = []
        for pool, dtype in zip(self.cache.layers[layer_index], (key_dtype, None), strict=True):
            _, kv_heads, head_dim = pool.shape
            heads = torch.arange(kv_heads, device=pool.device)[:, None, None]
            for blocks in (self.prefix_blocks, self.suffix_blocks):
                gathered = pool.view(-1, head_dim).index_select(0, (blocks * kv_heads + heads).flatten())
                copies.append(gathered.view(kv_heads * len(blocks), blocks.shape[1], head_dim).to(dtype=dtype))
        return copies

    def _get_mask(self, window: int, step: int) -> Tensor:
        if window not in self._mask_by_window or self._mask_by_window[window][0] != step:
            is_masked = self.key_steps > step
            if window:
                is_masked |= step - self.key_steps >= window
            self._mask_by_window[window] = step, torch.where(is_masked, -torch.inf, 0.0)[:, None]
        return self._mask_by_window[window][1]

    def _multiply_by_prefix(self, left: Tensor, prefix: Tensor) -> Tensor:
        """Multiply each row of `left`, [kv_heads, rows, query heads per KV head, n], by its group's matrix."""
        padded = left if self.has_equal_groups else left.index_select(1, self.pad_indices)
        product = torch.bmm(padded.reshape(len(prefix), -1, left.shape[-1]), prefix).view(*padded.shape[:-1], -1)
        return product if self.has_equal_groups else product.index_select(1, self.unpad_indices)

    def attend(self, layer_index: int, queries: Tensor, key: Tensor, value: Tensor, window: int, step: int) -> Tensor:
        if layer_index not in self._copies_by_layer:
            self._copies_by_layer[layer_index] = self._gather(layer_index)
        prefix_keys, suffix_keys, prefix_values, suffix_values = self._copies_by_layer[layer_index]
        shape, prefix_length, queries = key.shape[:2], prefix_keys.shape[1], queries.contiguous()
        suffix_keys[:, self.suffix_length + step] = key.flatten(0, 1)
        suffix_values[:, self.suffix_length + step] = value.flatten(0, 1)

        # Scores in bf16 would have a far larger error than the trainer's.
        scores = torch.bmm(queries.flatten(0, 1), suffix_keys.float().mT).unflatten(0, shape)
        if prefix_length:
            scores = torch.cat([self._multiply_by_prefix(queries, prefix_keys.float().mT), scores], -1)
        weights = scores.add_(self._get_mask(window, step)).softmax(-1)
        suffix_weights = weights[..., prefix_length:].flatten(0, 1).to(value.dtype)
        output = torch.bmm(suffix_weights, suffix_values).unflatten(0, shape)
        if prefix_length:
            output += self._multiply_by_prefix(weights[..., :prefix_length].to(value.dtype), prefix_values)
        return output.transpose(0, 1).flatten(1, 2)

    def flush(self, step_count: int) -> None:
        """Write the keys and values of the first `step_count` steps to the rows' new blocks."""
        blocks, is_valid = _pad_rows([blocks[:step_count] for blocks in self.new_blocks], self.cache.device)
        rows, steps = is_valid.nonzero(as_tuple=True)
        blocks, columns = blocks[rows, steps], self.suffix_length + steps
        while self._copies_by_layer:
            layer_index, (_, keys, _, values) = self._copies_by_layer.popitem()
            new_keys, new_values = (copy.unflatten(0, (-1, len(is_valid)))[:, rows, columns] for copy in (keys, values))
            self.cache.write(layer_index, blocks, new_keys, new_values)
