"""Linear layers for decoding on a CPU, where a product with few rows is limited by reading the weights."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tenfold.modeling.device import get_memory_limit
from tenfold.modeling.language_model import LanguageModel
from tenfold.modeling.lora import FusedLoraLinear

TYPICAL_ROWS = 32
MIN_FEATURES = 128
MAX_MEMORY_FRACTION = 0.2  # for the copies; further layers use oneDNN on their original weights
SAME_INPUT_NAMES = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]

type Multiply = Callable[[Tensor], Tensor]


class _LinearGroup(NamedTuple):
    """Children of `parent` that read the same input."""

    parent: nn.Module
    layers: dict[str, Any]

    @property
    def weight_bytes(self) -> int:
        return sum(layer.weight.nbytes for layer in self.layers.values())


class PackedLinears:
    """Fused and packed copies of the large linear layers, made on first use. Call `release` before an update."""

    def __init__(self, model: LanguageModel) -> None:
        capabilities = torch.cpu.get_capabilities()
        is_supported = model.device.type == "cpu" and torch.backends.mkldnn.is_available() and capabilities.get("avx2")
        if model.dtype == torch.bfloat16:
            is_supported = is_supported and capabilities.get("avx512_bf16")
        groups = [group for module in model.hf_model.get_decoder().modules() for group in _find_groups(module)]
        groups += [group for group in _find_groups(model.hf_model) if model.head.projection in group.layers.values()]
        self.groups = groups if is_supported else []
        self.copy_budget = MAX_MEMORY_FRACTION * get_memory_limit(model.device)
        self._substitutes: list[_LinearGroup] = []

    @property
    def max_copy_bytes(self) -> float:
        return min(self.copy_budget, sum(group.weight_bytes for group in self.groups))

    @cached_property
    def _half_products(self) -> list[Multiply | None]:
        """Frozen weights never change, so these copies are kept. Packing is single-threaded, and slow."""
        totals = accumulate(group.weight_bytes // 2 for group in self.groups)
        groups_in_budget = [
            group for group, total in zip(self.groups, totals, strict=True) if total <= self.copy_budget
        ]
        with ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
            return [*pool.map(_pack_as_half, groups_in_budget), *[None] * (len(self.groups) - len(groups_in_budget))]

    def _create_substitutes(self) -> Iterator[_LinearGroup]:
        copied_bytes = 0
        for group, multiply in zip(self.groups, self._half_products, strict=True):
            copied_bytes += group.weight_bytes // 2 if multiply else group.weight_bytes
            layers = list(group.layers.values())
            if not multiply and copied_bytes > self.copy_budget:
                multiply = _bind_unpacked(layers)
            product = _GroupProduct(layers, multiply)
            substitutes = (_PackedLinear(product, index, layer.weight) for index, layer in enumerate(layers))
            yield _LinearGroup(group.parent, dict(zip(group.layers, substitutes, strict=True)))

    def release(self) -> None:
        self._substitutes = []

    @contextmanager
    def substitute(self) -> Iterator[None]:
        """Replace the model's linear layers."""
        self._substitutes = self._substitutes or list(self._create_substitutes())
        _install_layers(self._substitutes)
        try:
            yield
        finally:
            _install_layers(self.groups)


def _install_layers(groups: list[_LinearGroup]) -> None:
    for parent, layers in groups:
        for name, layer in layers.items():
            parent.add_module(name, layer)


def _find_groups(parent: nn.Module) -> list[_LinearGroup]:
    if hasattr(parent, "base_layer") or isinstance(parent, nn.ModuleDict):
        return []  # an adapter reads the weights of its children
    linears: dict[str, Any] = {
        name: child for name, child in parent.named_children() if type(child) in (nn.Linear, FusedLoraLinear)
    }
    fused = [names for names in SAME_INPUT_NAMES if linears.keys() >= set(names)]
    groups = [{name: linears.pop(name) for name in names} for names in fused]
    groups += [{name: layer} for name, layer in linears.items()]
    return [
        _LinearGroup(parent, group) for group in groups if min(next(iter(group.values())).weight.shape) >= MIN_FEATURES
    ]


def _concatenate(tensors: list[Tensor], dim: int = 0) -> Tensor:
    tensors = [tensor for tensor in tensors if tensor.numel()]
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0].detach()


def _concatenate_biases(layers: list[Any], padding: int = 0) -> Tensor | None:
    if all(layer.bias is None for layer in layers):
        return None
    zeros = layers[0].weight.new_zeros
    return torch.cat(
        [*(zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers), zeros(padding)]
    )


def _pack_as_half(group: _LinearGroup) -> Multiply | None:
    """FBGEMM computes in fp32 from fp16 weights, which halves the bytes read. Return None if that would round them.

    Most checkpoints are stored in 16 bits, so their frozen weights qualify.
    """
    layers = list(group.layers.values())
    parameters = [parameter for layer in layers for parameter in (layer.weight, layer.bias) if parameter is not None]
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(
        torch.ops.quantized, "linear_dynamic_fp16"
    )
    if not has_fbgemm or any(parameter.requires_grad or parameter.dtype != torch.float32 for parameter in parameters):
        return None
    weight = _concatenate([layer.weight for layer in layers])
    # Only weights below 2^-17 lose bits from bf16 to fp16, and less in total than fp32 arithmetic does.
    if not all((rows - rows.half()).norm() <= 2**-24 * rows.norm() for rows in weight.split(1024)):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight, _concatenate_biases(layers))
    return lambda inputs: torch.ops.quantized.linear_dynamic_fp16(inputs, packed)


def _multiply_with_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def _bind_unpacked(layers: list[Any]) -> Multiply:
    return lambda inputs: _concatenate(
        [_multiply_with_onednn(inputs, layer.weight, layer.bias) for layer in layers], -1
    )


class _GroupProduct:
    """One product for a group. An adapter is not merged, because bf16 would round its effect away.

    Without `multiply_base`, the weights and LoRA's A are packed into one matrix in oneDNN's layout.
    """

    def __init__(self, layers: list[Any], multiply_base: Multiply | None) -> None:
        self.sizes, self.multiply_base = [len(layer.weight) for layer in layers], multiply_base
        downs, ups = zip(*map(_get_lora_factors, layers), strict=True)
        self.down, self.up = torch.cat(downs), torch.block_diag(*ups).T.contiguous()
        if not multiply_base:
            weight = _concatenate([*(layer.weight for layer in layers), self.down])
            self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
            self.bias = _concatenate_biases(layers, padding=len(self.down))
        self._last_inputs: Tensor | None = None

    def compute_outputs(self, inputs: Tensor) -> Sequence[Tensor]:
        """Return each layer's output. The group's later layers reuse the product that its first one computed."""
        if inputs is not self._last_inputs:
            multiply_base = self.multiply_base
            outputs = multiply_base(inputs) if multiply_base else _multiply_with_onednn(inputs, self.weight, self.bias)
            if len(self.down):
                if multiply_base:
                    base, reduced = outputs.flatten(0, -2), inputs.flatten(0, -2) @ self.down.T
                else:
                    base, reduced = outputs.flatten(0, -2).split_with_sizes(self.up.shape[::-1], 1)
                outputs = torch.addmm(base, reduced, self.up).view(*inputs.shape[:-1], -1)
            self._last_inputs, self._last_outputs = inputs, outputs.split_with_sizes(self.sizes, -1)
        return self._last_outputs


class _PackedLinear(nn.Module):
    def __init__(self, product: _GroupProduct, index: int, weight: Tensor) -> None:
        super().__init__()
        self.product, self.index = product, index
        self.weight = weight  # some models read its dtype

    def forward(self, inputs: Tensor) -> Tensor:
        return self.product.compute_outputs(inputs)[self.index]


def _get_lora_factors(layer: Any) -> tuple[Tensor, Tensor]:
    """Return A and the scaled B, which have rank 0 without an adapter."""
    if not isinstance(layer, FusedLoraLinear):
        return layer.weight[:0], layer.weight[:, :0]
    down, up, scale = layer.get_factors()
    return down, up * scale
