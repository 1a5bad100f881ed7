"""Log-probs and entropy from logits, with a backward pass that overwrites the logits by their gradient."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from tenfold.modeling.logit_constraints import EXCLUDED_LOGIT, ban_tokens

SLICE_LOGITS = {"cpu": 2**19, "cuda": 2**26}  # on a CPU, as many as stay in its cache


class SoftmaxKernels(Protocol):
    """Row-wise passes over contiguous [rows, columns] logits. All other tensors are [rows], in fp32."""

    def compute_statistics(self, logits: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logsumexp and the entropy of `logits / temperatures`."""

    def write_gradient(
        self, logits: Tensor, temperatures: Tensor, logsumexp: Tensor, offsets: Tensor, slopes: Tensor
    ) -> None:
        """Overwrite `logits` by `probs * (offsets + slopes * logprobs)`."""


class SlicedSoftmaxKernels:
    """Torch operations on a few rows at a time, in two reused buffers: new ones would fragment the heap."""

    @staticmethod
    def _iterate_slices(logits: Tensor, temperatures: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each slice of rows, its scaled logits in fp32, and a scratch buffer of the same shape."""
        size = min(len(logits), max(1, SLICE_LOGITS[logits.device.type] // logits.shape[1]))
        buffers = logits.new_empty(2, size, logits.shape[1], dtype=torch.float32)
        for start in range(0, len(logits), size):
            rows = slice(start, start + size)
            scaled, scratch = buffers[:, : len(logits[rows])]
            yield rows, scaled.copy_(logits[rows]).div_(temperatures[rows, None]).clamp_(min=EXCLUDED_LOGIT), scratch

    def compute_statistics(self, logits: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        logsumexp, entropy = torch.empty_like(temperatures), torch.empty_like(temperatures)
        for rows, scaled, scratch in self._iterate_slices(logits, temperatures):
            row_max = scaled.amax(-1)
            weights = torch.exp(scaled.sub_(row_max[:, None]), out=scratch)
            total = weights.sum(-1)
            logsumexp[rows] = row_max + total.log()
            entropy[rows] = total.log() - weights.mul_(scaled).sum(-1) / total
        return logsumexp, entropy

    def write_gradient(
        self, logits: Tensor, temperatures: Tensor, logsumexp: Tensor, offsets: Tensor, slopes: Tensor
    ) -> None:
        for rows, scaled, scratch in self._iterate_slices(logits, temperatures):
            probs = torch.exp(logprobs := scaled.sub_(logsumexp[rows, None]), out=scratch)
            logits[rows] = probs.mul_(logprobs.mul_(slopes[rows, None]).add_(offsets[rows, None]))


class FusedLogprobs(torch.autograd.Function):
    """Returns the log-probs at the distinct (`target_rows`, `target_columns`) pairs, and each row's entropy.

    It takes ownership of `logits`, and saves no other tensor of that size.
    """

    @staticmethod
    def forward(
        context: Any,
        logits: Tensor,
        temperatures: Tensor,
        banned_ids: Tensor,
        target_rows: Tensor,
        target_columns: Tensor,
        kernels: SoftmaxKernels,
    ) -> tuple[Tensor, Tensor]:
        logsumexp, entropy = kernels.compute_statistics(ban_tokens(logits, banned_ids), temperatures)
        logprobs = logits[target_rows, target_columns].float() / temperatures[target_rows] - logsumexp[target_rows]
        context.kernels = kernels
        context.save_for_backward(logits, temperatures, target_rows, target_columns, logsumexp, logprobs, entropy)
        return logprobs, entropy

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        logits, temperatures, rows, columns, logsumexp, logprobs, entropy = context.saved_tensors
        grad_logprobs, grad_entropy = gradients
        offsets = -(grad_entropy * entropy).index_add_(0, rows, grad_logprobs) / temperatures
        slopes = -grad_entropy / temperatures
        context.kernels.write_gradient(logits, temperatures, logsumexp, offsets, slopes)
        # A likely target's two terms nearly cancel, so they are added in fp32 before rounding.
        at_targets = logprobs.exp() * (offsets[rows] + slopes[rows] * logprobs) + grad_logprobs / temperatures[rows]
        return logits.index_put_((rows, columns), at_targets.to(logits.dtype)), None, None, None, None, None
