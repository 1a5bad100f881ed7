"""4-bit base weights through bitsandbytes, as in QLoRA. Only the text decoder's linear layers are quantized."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig

from tenfold.modeling.vision import get_encoder_modules
from tenfold.types.model import ModelConfig
from tenfold.utils.errors import require


def require_quantizable(config: ModelConfig) -> None:
    """Raise if `model.quantization` cannot be applied. No weights are downloaded."""
    require(
        find_spec("bitsandbytes"),
        f"model.quantization={config.quantization} needs bitsandbytes, which is not installed where the workers run. "
        "Install the extra with `pip install '.[bitsandbytes]'` in Tenfold's checkout.",
    )
    hf_config = config.get_files(weights=False).load_config()
    require(
        not getattr(hf_config, "quantization_config", None),
        f"model.quantization: {config.name} is already quantized. Set model.name to its unquantized model.",
    )
    text_config = hf_config.get_text_config()
    require(
        not any(getattr(text_config, key, None) for key in ("num_experts", "num_local_experts", "n_routed_experts")),
        f"model.quantization: bitsandbytes cannot quantize the experts of {config.name}, which are most of its "
        "weights. Remove model.quantization, and raise runner.workers or set train.offload_parameters=true.",
    )


def create_loading_options(empty_model: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` quantizes each weight on `device` as it reads it."""
    excluded = {empty_model.get_output_embeddings(), *get_encoder_modules(empty_model)}
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[name for name, module in empty_model.named_modules() if module in excluded],
    )
    return {"quantization_config": config, "device_map": {"": device}}


def find_quantized_layers(hf_model: Any) -> list[nn.Module]:
    """Return the layers whose weight is packed into 4 bits, without peft's wrappers, whose class has the same name."""
    return [
        module
        for module in hf_model.modules()
        if isinstance(module, nn.Linear) and type(module).__name__ == "Linear4bit"
    ]


def disable_inference_layout(hf_model: Any) -> None:
    """On a CPU with AVX-512 bf16, a layer would repack its weight into a layout that its backward pass misreads."""
    for layer in list[Any](find_quantized_layers(hf_model)):
        layer.support_avx512bf16_for_cpu = False


def get_unpacked_shape(parameter: Any) -> torch.Size:
    """Return the shape of a parameter before any quantization."""
    return getattr(parameter, "quant_state", parameter).shape
