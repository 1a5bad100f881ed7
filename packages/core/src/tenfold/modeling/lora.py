"""LoRA adapters, through peft. They are never merged, so the base weights stay bit-identical."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import inject_adapter_in_model
from peft.tuners.lora import Linear, LoraLayer
from torch import Tensor
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from tenfold.modeling.vision import is_multimodal
from tenfold.types.training import EXPERT_LORA_TYPES, EXPERT_PROJECTIONS
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed

ADAPTER_NAME = "default"


class FusedLoraLinear(Linear):
    """peft's layer, except that the last product accumulates into the output, which saves two passes over it."""

    def get_factors(self) -> tuple[Tensor, Tensor, float]:
        """Return A, B and the scale of their product."""
        return self.lora_A[ADAPTER_NAME].weight, self.lora_B[ADAPTER_NAME].weight, self.scaling[ADAPTER_NAME]

    def forward(self, inputs: Tensor) -> Tensor:
        down, up, scale = self.get_factors()
        flat = inputs.flatten(0, -2)
        outputs = linear(flat, self.base_layer.weight, self.base_layer.bias)
        if scale:
            outputs.addmm_(linear(flat, down), up.T, alpha=scale)
        return outputs.unflatten(0, inputs.shape[:-1])


def select_target_modules(hf_model: Any, names: list[str] | None) -> str | list[str]:
    """Return peft's `target_modules` for the text decoder's linear layers with these `names`, or for all of them."""
    if not is_multimodal(hf_model.config):
        return list(names) if names else "all-linear"
    decoder = hf_model.get_decoder()
    decoder_name = next(name for name, module in hf_model.named_modules() if module is decoder)
    alternatives = "|".join(map(re.escape, names or _list_linear_names(hf_model)))
    return rf".*{decoder_name.rpartition('.')[2]}\.(.*\.)?({alternatives})"


def require_target_modules(hf_model: Any, names: list[str]) -> None:
    """Raise unless each of `names` is a linear layer of the text decoder. peft ignores those that match nothing."""
    paths = _list_linear_paths(hf_model)
    if hf_model.config.model_type in EXPERT_LORA_TYPES:
        paths += EXPERT_PROJECTIONS
    unknown = _list_unmatched_names(names, paths)
    require(
        not unknown,
        f"train.lora_target_modules: the model's text decoder has no linear layer named {', '.join(unknown)}. "
        f"It has {', '.join(_list_linear_names(hf_model))}.",
    )


def _list_unmatched_names(names: list[str], paths: list[str]) -> list[str]:
    return [name for name in names if not any(f".{path}".endswith(f".{name}") for path in paths)]


def _list_linear_paths(hf_model: Any) -> list[str]:
    decoder = hf_model.get_decoder() if is_multimodal(hf_model.config) else hf_model
    return [
        name
        for name, module in decoder.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not hf_model.get_output_embeddings()
    ]


def _list_linear_names(hf_model: Any) -> list[str]:
    return sorted({path.rpartition(".")[2] for path in _list_linear_paths(hf_model)})


def add_adapter(hf_model: Any, config: Any) -> None:
    """Inject the LoRA layers of a peft `config` in place, and fuse the plain linear ones."""
    config.inference_mode = False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="fan_in_fan_out")  # peft corrects it by itself
        inject_adapter_in_model(config, hf_model, ADAPTER_NAME)
    for layer in hf_model.modules():
        is_linear = type(layer) is Linear and type(layer.base_layer) is torch.nn.Linear
        if is_linear and not layer.lora_variant and layer.lora_B[ADAPTER_NAME].bias is None:
            layer.__class__ = FusedLoraLinear


def create_initial_weight(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Return peft's default initialisation, independent of the device and of the number of workers."""
    value = torch.zeros(shape)
    if "lora_A" in name:
        bound = shape[1] ** -0.5
        value.uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
    return value


@contextmanager
def disable_adapter(hf_model: Any) -> Iterator[None]:
    """Compute with the base weights only, for the duration of the context."""
    # peft's own switch also changes requires_grad, which FSDP does not expect between passes.
    layers = [module for module in hf_model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale(ADAPTER_NAME, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER_NAME, 1)


def list_unadapted_names(hf_model: Any, names: list[str]) -> list[str]:
    """Return those of `names` that match no layer with an adapter."""
    paths = [path for path, module in hf_model.named_modules() if isinstance(module, LoraLayer)]
    if hf_model.peft_config[ADAPTER_NAME].target_parameters:
        paths += EXPERT_PROJECTIONS
    return _list_unmatched_names(names, paths)
