"""Attention that reads the KV cache in place through block tables, with a Triton kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tenfold.modeling.attention.kv_cache import DecodeAttention, KVCache, PrefillAttention, PrefillSpan
from tenfold.modeling.device import round_up, to_device

TABLE_ALIGNMENT = 4  # int32 entries; the kernel assumes 16-byte alignment
PREFILL_TILE_ROWS = 64  # queries times query heads per KV head


def upload_block_tables(tables: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, np.ndarray]:
    """Return the concatenated tables and each one's address. The addresses are valid while that tensor is alive."""
    offsets = np.cumsum([0, *(round_up(len(table), TABLE_ALIGNMENT) for table in tables)])
    packed = np.zeros(offsets[-1], dtype=np.int32)
    for offset, table in zip(offsets, tables, strict=False):
        packed[offset : offset + len(table)] = table
    storage = to_device(packed, device)
    return storage, storage.data_ptr() + offsets[:-1] * packed.itemsize


class PagedPrefillAttention(PrefillAttention):
    """Prefill attention that reads the KV cache in place, with a Triton kernel."""

    def __init__(self, cache: KVCache, spans: Sequence[PrefillSpan]) -> None:
        self.cache, self.spans = cache, spans
        self.block_tables, self.table_addresses = upload_block_tables(
            [span.block_table for span in spans], cache.device
        )
        new_blocks = np.concatenate([span.block_table[span.start :] for span in spans])
        self.new_blocks, self.token_order = to_device(new_blocks, cache.device), np.arange(len(new_blocks))
        self._tiles_by_size: dict[int, list[Tensor]] = {}

    def _build_tiles(self, tile_tokens: int) -> list[Tensor]:
        """Split the spans into tiles. Return their table addresses, context lengths and query offsets."""
        addresses, lengths, query_counts = [], [], [np.zeros(1, dtype=np.int64)]
        for span, address in zip(self.spans, self.table_addresses, strict=True):
            starts = np.arange(span.start, len(span.block_table), tile_tokens)
            lengths.append(np.minimum(starts + tile_tokens, len(span.block_table)))
            query_counts.append(lengths[-1] - starts)
            addresses.append(np.full(len(starts), address))
        arrays = np.concatenate(addresses), np.concatenate(lengths), np.concatenate(query_counts).cumsum()
        return [to_device(array, self.cache.device) for array in arrays]

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        from tenfold.modeling.triton_kernels.paged_attention import run_paged_attention

        tile_tokens = max(1, PREFILL_TILE_ROWS // (len(query) // len(key)))
        if tile_tokens not in self._tiles_by_size:
            self._tiles_by_size[tile_tokens] = self._build_tiles(tile_tokens)
        self.cache.write(module.layer_idx, self.new_blocks, key, value)
        addresses, lengths, query_offsets = self._tiles_by_size[tile_tokens]
        pool_addresses = self.cache.addresses[module.layer_idx]
        return run_paged_attention(
            query, key, value, pool_addresses, addresses, lengths, scale, window, query_offsets, tile_tokens
        )


class PagedDecodeAttention(DecodeAttention):
    """Has no host-side state, so a CUDA graph can replay it.

    `lengths` counts each row's tokens including the new one, and is 0 for a row that is finished or is padding.
    """

    def __init__(self, cache: KVCache, table_addresses: Tensor, lengths: Tensor) -> None:
        self.cache, self.table_addresses, self.lengths = cache, table_addresses, lengths

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        from tenfold.modeling.triton_kernels.paged_attention import run_paged_attention

        pool_addresses = self.cache.addresses[module.layer_idx]
        return run_paged_attention(query, key, value, pool_addresses, self.table_addresses, self.lengths, scale, window)
