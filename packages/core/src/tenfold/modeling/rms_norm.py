"""RMSNorm in fewer passes and less memory than transformers' version, which runs each operation in fp32."""

from typing import Any

import torch
from torch import Tensor, nn

# These classes all compute the same formula.
STOCK_CLASSES = {"LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "Qwen2_5_VLRMSNorm"}


class FusedRMSNorm(nn.Module):
    """A replacement for `STOCK_CLASSES` that shares their weight."""

    def __init__(self, weight: nn.Parameter, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = weight, epsilon

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.device.type != "cpu" or torch.compiler.is_compiling():
            return torch.rms_norm(inputs, self.weight.shape, self.weight, self.epsilon)
        if torch.is_grad_enabled():
            return _CpuRMSNorm.apply(inputs, self.weight, self.epsilon)
        return _normalize(inputs, self.weight, self.epsilon)[0]


def replace_rms_norms(hf_model: nn.Module) -> None:
    """Replace each stock RMSNorm module with a `FusedRMSNorm`, in place."""
    for name, module in list[Any](hf_model.named_modules()):
        if type(module).__name__ in STOCK_CLASSES:
            hf_model.set_submodule(name, FusedRMSNorm(module.weight, module.variance_epsilon))


def _normalize(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the output and the reciprocal root mean square."""
    upcast = inputs.to(torch.float32, copy=True)
    rstd = torch.linalg.vector_norm(upcast, dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
    return upcast.mul_(rstd).to(inputs.dtype).mul_(weight), rstd


class _CpuRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        outputs, rstd = _normalize(inputs, weight, epsilon)
        context.save_for_backward(inputs, weight, rstd)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # RMSNorm is a layer norm whose mean is fixed at 0, so that kernel serves once its mean term is cancelled.
        inputs, weight, rstd = context.saved_tensors
        grad_outputs = gradients[0].contiguous()
        output_mask = [True, context.needs_input_grad[1], False]
        grad_inputs, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad_outputs, inputs, weight.shape, torch.zeros_like(rstd), rstd, weight.float(), None, output_mask
        )
        mean_term = (grad_outputs @ weight)[..., None] * rstd / len(weight)
        return grad_inputs.add_(mean_term.to(inputs.dtype)), grad_weight, None
