"""The memory of the KV cache, and the description of the passes that use it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tenfold.modeling.attention.interface import AttentionBackend, LayerSpec


class KVCache:
    """Each layer's keys and values as [blocks, kv_heads, head_dim] tensors. A block holds one token.

    Kernels read the tensors' addresses from `addresses`, which itself never moves. The memory can therefore be
    released for training and allocated again without invalidating a CUDA graph.
    """

    def __init__(self, specs: Sequence[LayerSpec], device: torch.device) -> None:
        self.specs, self.device = specs, device
        self.bytes_per_block = sum(spec.kv_bytes_per_token for spec in specs)
        self.layers: list[list[Tensor]] = []
        self.addresses = torch.zeros(len(specs), 2, dtype=torch.int64, device=device)

    def allocate(self, block_count: int) -> None:
        self.layers = [
            [
                torch.empty(block_count, spec.kv_heads, head_dim, dtype=spec.dtype, device=self.device)
                for head_dim in (spec.key_dim, spec.value_dim)
            ]
            for spec in self.specs
        ]
        self.addresses.copy_(torch.tensor([[tensor.data_ptr() for tensor in layer] for layer in self.layers]))

    def release(self) -> None:
        self.layers = []

    def write(self, layer_index: int, blocks: Tensor, key: Tensor, value: Tensor) -> None:
        """Store [kv_heads, tokens, head_dim] keys and values, one token in each of `blocks`."""
        for pool, new in zip(self.layers[layer_index], (key, value), strict=True):
            pool.index_copy_(0, blocks, new.transpose(0, 1).to(pool.dtype))


class PrefillSpan(NamedTuple):
    """The tokens of one sequence that a prefill pass computes: those from `start` to the end of `block_table`."""

    block_table: np.ndarray
    start: int


class PrefillAttention(AttentionBackend):
    """Stores the spans' keys and values, and attends over the cache."""

    uses_kv_cache = True
    token_order: np.ndarray  # for each token of the pass, its index in the concatenated spans


class DecodeAttention(AttentionBackend):
    """Attends from one new token per row, for several consecutive steps."""

    uses_kv_cache = True

    def end_step(self) -> None:
        """Called on the host after each forward pass that is not replayed from a graph."""

    def flush(self) -> None:
        """Write any keys and values that are still held outside the cache."""


_active_backend: Any = None


class OpaqueAttention(AttentionBackend):
    """Hides a backend from torch.compile behind a custom operator, so prefill and decode share one compiled layer."""

    compiles_layers = True
    uses_kv_cache = True

    def __init__(self, backend: AttentionBackend, specs: Sequence[LayerSpec]) -> None:
        self.backend, self.specs = backend, specs

    def __enter__(self) -> OpaqueAttention:
        global _active_backend
        _active_backend = self
        return self

    def __exit__(self, *_: object) -> None:
        global _active_backend
        _active_backend = None

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        # An int layer index would be a constant of the graph, and each layer would be compiled separately.
        return _attend_with_active_backend(query, key, value, module.layer_index_tensor, scale, window)


# Writes to the KV cache are not declared: the cache is no input of the graph, and the layers run in data order.
@torch.library.custom_op("tenfold::attend", mutates_args=())
def _attend_with_active_backend(
    query: Tensor, key: Tensor, value: Tensor, layer_index: Tensor, scale: float, window: int
) -> Tensor:
    module = _active_backend.specs[layer_index.tolist()].module  # `layer_index` is on the host
    return _active_backend.backend.attend(module, query, key, value, scale, window).contiguous()


@_attend_with_active_backend.register_fake
def _create_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(query.shape[1], query.shape[0], value.shape[2])
