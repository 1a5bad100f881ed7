"""Attention over packed tokens, plugged into stock models through transformers' attention interface."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION_NAME = "tenfold_packed"


class AttentionBackend(ABC):
    """Defines which keys each token of one forward pass attends to, and computes that attention."""

    compiles_layers = False  # whether the decoder layers of this pass run under torch.compile
    uses_kv_cache = False  # whether this is an inference pass, for which all parameters are already unsharded

    @abstractmethod
    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """Map [heads, tokens, head_dim] inputs to a [tokens, heads, head_dim] output. `window` 0 is unlimited."""


class UnsupportedAttentionError(Exception):
    """The model's attention needs more than a mask over packed tokens."""


class LayerSpec(NamedTuple):
    """What one attention layer passes to its backend."""

    module: Any
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    window: int

    @property
    def kv_bytes_per_token(self) -> int:
        return self.kv_heads * (self.key_dim + self.value_dim) * self.dtype.itemsize


class LayerRecorder(AttentionBackend):
    """Records each layer's `LayerSpec`, by layer index, and returns zeros."""

    def __init__(self) -> None:
        self.specs: dict[int, LayerSpec] = {}
        self.has_repeated_layer = False

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        self.has_repeated_layer |= module.layer_idx in self.specs
        self.specs[module.layer_idx] = LayerSpec(module, len(key), key.shape[-1], value.shape[-1], value.dtype, window)
        return value.new_zeros(query.shape[1], len(query), value.shape[-1])


def _forward_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    attention_backend: AttentionBackend,
    **options: Any,
) -> tuple[Tensor, None]:
    for feature in ("softcap", "s_aux", "position_bias"):
        if options.get(feature) is not None:
            raise UnsupportedAttentionError(f"its attention uses {feature}")
    if mask is not None:
        raise UnsupportedAttentionError("it builds its own attention mask")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window = options.get("sliding_window") or 0
    return attention_backend.attend(module, query[0], key[0], value[0], scale, window)[None], None


AttentionInterface.register(IMPLEMENTATION_NAME, _forward_attention)
