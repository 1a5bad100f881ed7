"""Causal attention over a paged KV cache, for prefill and decode."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenfold.modeling.attention.interface import UnsupportedAttentionError

MAX_SPLITS = 32
PROGRAMS_PER_MULTIPROCESSOR = 2  # with fewer decode programs than this, each row's keys are split over several
KEY_TILE_BYTES = 2**14
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 3}
LOG2_E = 1.4426950408889634


@triton.jit(do_not_specialize=["window"])
def paged_attention_kernel(  # type: ignore[no-untyped-def]
    query_ptr, key_ptr, value_ptr, output_ptr, logsumexp_ptr,
    pool_addresses_ptr, table_addresses_ptr, lengths_ptr, query_offsets_ptr, scale_log2, window,
    query_head_stride, query_token_stride, key_head_stride, key_token_stride, value_head_stride, value_token_stride,
    KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, IS_DECODE: tl.constexpr,
    IS_SPLIT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One program runs an online softmax for a tile of queries, one KV head and one split of the keys.

    A tile's queries are the last tokens of a context of `length` tokens. Its rows are (token, query head) pairs.
    """
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    pool_pointer_type = tl.pointer_type(value_ptr.dtype.element_ty)
    key_pool = tl.multiple_of(tl.load(pool_addresses_ptr).to(pool_pointer_type), 16)
    value_pool = tl.multiple_of(tl.load(pool_addresses_ptr + 1).to(pool_pointer_type), 16)
    block_table = tl.multiple_of(tl.load(table_addresses_ptr + tile).to(tl.pointer_type(tl.int32)), 16)
    length = tl.load(lengths_ptr + tile).to(tl.int32)
    rows, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    is_dim = dims < HEAD_DIM

    if IS_DECODE:
        first_query, query_count = tile.to(tl.int64), 1
        if length > 0:  # every split stores the same key and value, and reads them after its own barrier
            new_offsets = (tl.load(block_table + length - 1).to(tl.int64) * KV_HEADS + kv_head) * HEAD_DIM + dims
            new_key = tl.load(key_ptr + kv_head * key_head_stride + tile * key_token_stride + dims, is_dim)
            new_value = tl.load(value_ptr + kv_head * value_head_stride + tile * value_token_stride + dims, is_dim)
            tl.store(key_pool + new_offsets, new_key, is_dim)
            tl.store(value_pool + new_offsets, new_value, is_dim)
        tl.debug_barrier()
    else:
        first_query = tl.load(query_offsets_ptr + tile)
        query_count = (tl.load(query_offsets_ptr + tile + 1) - first_query).to(tl.int32)

    tokens, heads = first_query + rows // GROUP_SIZE, kv_head * GROUP_SIZE + rows % GROUP_SIZE
    is_row = rows < query_count * GROUP_SIZE
    query_positions = length - query_count + rows // GROUP_SIZE
    query_offsets = heads[:, None] * query_head_stride + tokens[:, None] * query_token_stride + dims[None, :]
    query = tl.load(query_ptr + query_offsets, is_row[:, None] & is_dim[None, :], other=0.0).to(
        key_pool.dtype.element_ty
    )

    span = tl.where(window > 0, window, length)
    first_key = tl.maximum(0, length - query_count - span + 1) // BLOCK_N * BLOCK_N
    split_length = tl.cdiv(tl.cdiv(length - first_key, tl.num_programs(2)), BLOCK_N) * BLOCK_N
    split_start = first_key + split * split_length
    split_end = tl.minimum(length, split_start + split_length)

    running_max = tl.full([BLOCK_M], -1e30, tl.float32)  # finite, so that a fully masked tile gives no NaN
    running_sum = tl.zeros([BLOCK_M], tl.float32)
    accumulator = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(split_start, split_end, BLOCK_N):
        key_positions = start + tl.arange(0, BLOCK_N)
        is_key = key_positions < split_end
        blocks = tl.load(block_table + key_positions, is_key, other=0).to(tl.int64)
        offsets = (blocks[:, None] * KV_HEADS + kv_head) * HEAD_DIM + dims[None, :]
        keys = tl.load(key_pool + offsets, is_key[:, None] & is_dim[None, :], other=0.0)
        values = tl.load(value_pool + offsets, is_key[:, None] & is_dim[None, :], other=0.0)
        distances = query_positions[:, None] - key_positions[None, :]
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale_log2
        scores = tl.where((distances >= 0) & (distances < span), scores, float("-inf"))
        next_max = tl.maximum(running_max, tl.max(scores, 1))
        rescale, weights = tl.exp2(running_max - next_max), tl.exp2(scores - next_max[:, None])
        running_sum = running_sum * rescale + tl.sum(weights, 1)
        accumulator = tl.dot(weights.to(values.dtype), values, accumulator * rescale[:, None], input_precision="ieee")
        running_max = next_max

    running_sum = tl.maximum(running_sum, 1e-30)
    output_rows = (tokens * KV_HEADS * GROUP_SIZE + heads) * tl.num_programs(2) + split
    output_offsets = output_rows[:, None] * HEAD_DIM + dims[None, :]
    tl.store(output_ptr + output_offsets, accumulator / running_sum[:, None], is_row[:, None] & is_dim[None, :])
    if IS_SPLIT:
        tl.store(logsumexp_ptr + output_rows, running_max + tl.log2(running_sum), is_row)


@triton.jit(do_not_specialize=["split_count"])
def merge_splits_kernel(  # type: ignore[no-untyped-def]
    partial_ptr, logsumexp_ptr, output_ptr, split_count,
    HEAD_DIM: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One program averages the splits' outputs for one (token, query head), weighted by their softmax sums."""
    row, splits, dims = tl.program_id(0), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    partial_rows, is_split, is_dim = row * split_count + splits, splits < split_count, dims < HEAD_DIM
    logsumexp = tl.load(logsumexp_ptr + partial_rows, is_split, other=float("-inf"))
    weights = tl.exp2(logsumexp - tl.max(logsumexp, 0))
    offsets = partial_rows[:, None] * HEAD_DIM + dims[None, :]
    partials = tl.load(partial_ptr + offsets, is_split[:, None] & is_dim[None, :], other=0.0)
    tl.store(output_ptr + row * HEAD_DIM + dims, tl.sum(partials * weights[:, None], 0) / tl.sum(weights, 0), is_dim)


@cache
def _count_multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def get_block_sizes(tile_rows: int, head_dim: int, dtype: torch.dtype) -> dict[str, int]:
    """`tl.dot` needs powers of two of at least 16."""
    block_m, block_d = (max(16, triton.next_power_of_2(size)) for size in (tile_rows, head_dim))
    block_n = min(64, max(16, KEY_TILE_BYTES // (block_d * dtype.itemsize)))
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_D": block_d}


def run_paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pool_addresses: Tensor,
    table_addresses: Tensor,
    lengths: Tensor,
    scale: float,
    window: int,
    query_offsets: Tensor | None = None,
    tile_tokens: int = 1,
) -> Tensor:
    """Map [heads, tokens, head_dim] inputs to a [tokens, heads, head_dim] output.

    Without `query_offsets` this decodes: each token is a tile, and the kernel stores its key and value.
    """
    if key.shape[-1] != value.shape[-1]:
        raise UnsupportedAttentionError("its keys and values have different head sizes")
    query, key, value = (tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in (query, key, value))
    (heads, token_count, head_dim), kv_heads, is_decode = query.shape, len(key), query_offsets is None
    min_programs = PROGRAMS_PER_MULTIPROCESSOR * _count_multiprocessors(query.device)
    split_count = min(MAX_SPLITS, triton.cdiv(min_programs, token_count * kv_heads)) if is_decode else 1
    partial = logsumexp = output = value.new_empty(token_count, heads, head_dim)
    if split_count > 1:
        partial = value.new_empty(token_count, heads, split_count, head_dim, dtype=torch.float32)
        logsumexp = value.new_empty(token_count, heads, split_count, dtype=torch.float32)
    block_sizes = get_block_sizes(tile_tokens * heads // kv_heads, head_dim, value.dtype)
    paged_attention_kernel[(len(lengths), kv_heads, split_count)](
        query, key, value, partial, logsumexp,
        pool_addresses, table_addresses, lengths, lengths if is_decode else query_offsets, scale * LOG2_E, window,
        *query.stride()[:2], *key.stride()[:2], *value.stride()[:2],
        kv_heads, heads // kv_heads, head_dim, is_decode, split_count > 1, **block_sizes, **LAUNCH_OPTIONS,
    )  # fmt: skip
    if split_count > 1:
        merge_splits_kernel[(token_count * heads,)](
            partial, logsumexp, output, split_count, head_dim, MAX_SPLITS, block_sizes["BLOCK_D"]
        )
    return output
