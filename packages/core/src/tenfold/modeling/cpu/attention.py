"""Attention as plain matrix products, which on a CPU are two to three times as fast as torch's fused kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

MAX_SCORES = 2**24  # above this the fused kernel is used, because it does not materialise the scores
MAX_SAVED_KEYS = 512  # above this the backward pass recomputes the attention weights, so memory stays linear


def compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Inputs are [blocks, heads, tokens, head_dim], and `mask` is added to the scores."""
    if query.device.type != "cpu" or query.shape[:-1].numel() * key.shape[-2] > MAX_SCORES:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return _MatmulAttention.apply(query.contiguous(), key.contiguous(), value.contiguous(), mask, scale)


def _compute_weights(query: Tensor, key: Tensor, mask: Tensor, scale: float) -> Tensor:
    scores = query.float() @ key.float().mT  # in bf16 a score of 20 would have an error of 0.06
    return torch.add(mask, scores, alpha=scale, out=scores).softmax(-1).to(query.dtype)


class _MatmulAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        weights = _compute_weights(query, key, mask, scale)
        context.scale = scale
        context.save_for_backward(query, key, value, mask, weights if key.shape[-2] <= MAX_SAVED_KEYS else None)
        return weights @ value

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, weights = context.saved_tensors
        weights = _compute_weights(query, key, mask, context.scale) if weights is None else weights
        grad_output = gradients[0].contiguous()
        grad_scores = torch.ops.aten._softmax_backward_data(grad_output @ value.mT, weights, -1, weights.dtype)
        grad_query = (grad_scores @ key).mul_(context.scale)
        grad_key = (grad_scores.mT @ query).mul_(context.scale)
        return grad_query, grad_key, weights.mT @ grad_output, None, None
