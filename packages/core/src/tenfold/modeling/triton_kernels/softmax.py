"""`SoftmaxKernels` in one pass over the logits each, with no fp32 copy of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 4096


@triton.jit
def softmax_statistics_kernel(  # type: ignore[no-untyped-def]
    logits_ptr, temperatures_ptr, logsumexp_ptr, entropy_ptr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    scale = 1 / tl.load(temperatures_ptr + row)
    # `moment` sums exp(x - running_max) * (x - running_max).
    running_max, total, moment = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, COLUMNS, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + row * COLUMNS + columns, columns < COLUMNS, other=float("-inf"))
        scaled = tl.maximum(logits.to(tl.float32) * scale, -1e30, propagate_nan=tl.PropagateNan.ALL)
        next_max = tl.maximum(running_max, tl.max(scaled, 0))
        shift, weights = running_max - next_max, tl.exp(scaled - next_max)
        moment = tl.exp(shift) * (moment + shift * total) + tl.sum(weights * (scaled - next_max), 0)
        total = tl.exp(shift) * total + tl.sum(weights, 0)
        running_max = next_max
    tl.store(logsumexp_ptr + row, running_max + tl.log(total))
    tl.store(entropy_ptr + row, tl.log(total) - moment / total)


@triton.jit
def softmax_gradient_kernel(  # type: ignore[no-untyped-def]
    logits_ptr, temperatures_ptr, logsumexp_ptr, offsets_ptr, slopes_ptr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits_ptr + row * COLUMNS + columns
    scaled = tl.load(pointers, columns < COLUMNS, other=0.0).to(tl.float32) * (1 / tl.load(temperatures_ptr + row))
    logprobs = tl.maximum(scaled - tl.load(logsumexp_ptr + row), -1e30)
    gradient = tl.exp(logprobs) * (tl.load(offsets_ptr + row) + tl.load(slopes_ptr + row) * logprobs)
    tl.store(pointers, gradient, columns < COLUMNS)


class TritonSoftmaxKernels:
    """`SoftmaxKernels` for GPUs."""

    @staticmethod
    def compute_statistics(logits: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        logsumexp, entropy = torch.empty_like(temperatures), torch.empty_like(temperatures)
        softmax_statistics_kernel[(len(logits),)](
            logits, temperatures, logsumexp, entropy, logits.shape[1], BLOCK_SIZE, num_warps=8
        )
        return logsumexp, entropy

    @staticmethod
    def write_gradient(
        logits: Tensor, temperatures: Tensor, logsumexp: Tensor, offsets: Tensor, slopes: Tensor
    ) -> None:
        softmax_gradient_kernel[(len(logits), triton.cdiv(logits.shape[1], BLOCK_SIZE))](
            logits, temperatures, logsumexp, offsets, slopes, logits.shape[1], BLOCK_SIZE, num_warps=8
        )
