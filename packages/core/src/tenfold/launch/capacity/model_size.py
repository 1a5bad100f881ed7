"""A model's tensor shapes and parameter counts, read without its weights."""

import json
import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from tenfold.types.model import ModelConfig, ModelFiles
from tenfold.utils.errors import TenfoldError, summarize_error

HEADER_TIMEOUT_SECONDS = 10
GPT2_KEYS = {"n_embd": "hidden_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
# Encoders of other modalities, multi-token prediction layers and stored attention masks. None of them is trained.
AUXILIARY_TENSOR = re.compile(r"visual|vision|audio|connector|projector|^mtp\.|\.attn\.(masked_)?bias$|inv_freq$")
LAYER_INDEX = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
OUTPUT_HEAD = re.compile(r"(^|\.)lm_head\.weight$")
# transformers loads these as plain parameters. They are not quantized, and any LoRA weights on them are not counted.
EXPERT_OR_ROUTER = re.compile(r"\.experts\.|\.(gate|router)\.weight$")


class UnknownSizeError(TenfoldError):
    """The tensor shapes of a model cannot be read."""


class StoredTensor(NamedTuple):
    """One entry of a safetensors header."""

    shape: tuple[int, ...]
    byte_count: int


@dataclass
class ModelSize:
    """The tensors of a base model, with its config.json and that of its stored adapter, if any."""

    files: ModelFiles
    tensors: dict[str, StoredTensor]

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json, with the text decoder's keys at the top level."""
        config = _read_json(self.files.base / "config.json")
        aliases = {key: config[alias] for alias, key in GPT2_KEYS.items() if alias in config}
        return aliases | config | (config.get("text_config") or {})

    @cached_property
    def decoder_shapes(self) -> dict[str, tuple[int, ...]]:
        """The parameters that full fine-tuning trains. A tied output head is not repeated."""
        layer_count = self.config.get("num_hidden_layers", math.inf)
        return {
            name: tensor.shape
            for name, tensor in self.tensors.items()
            if not AUXILIARY_TENSOR.search(name)
            and not (self.config.get("tie_word_embeddings") and OUTPUT_HEAD.search(name))
            and not ((match := LAYER_INDEX.search(name)) and int(match[1]) >= layer_count)
        }

    @cached_property
    def linear_shapes(self) -> dict[str, tuple[int, ...]]:
        """The weight shapes of the decoder layers' linear modules, by module name."""
        return {
            name.removesuffix(".weight"): shape
            for name, shape in self.decoder_shapes.items()
            if len(shape) == 2 and LAYER_INDEX.search(name) and not EXPERT_OR_ROUTER.search(name)
        }

    @cached_property
    def decoder_parameter_count(self) -> int:
        return sum(map(math.prod, self.decoder_shapes.values()))

    @property
    def auxiliary_parameter_count(self) -> int:
        """The parameters outside the text decoder, such as a vision encoder's. They are not always loaded."""
        return sum(math.prod(tensor.shape) for name, tensor in self.tensors.items() if AUXILIARY_TENSOR.search(name))

    @property
    def head_parameter_count(self) -> int:
        """The parameters of the output head, or 0 if it is tied to the embeddings."""
        return sum(math.prod(shape) for name, shape in self.decoder_shapes.items() if OUTPUT_HEAD.search(name))

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.byte_count for tensor in self.tensors.values())

    @property
    def kv_values_per_token(self) -> int:
        """The elements of one token's keys and values in all layers, or 0 if config.json has other key names."""
        config = self.config
        if not (head_count := config.get("num_attention_heads")):
            return 0
        layer_types = config.get("layer_types") or ["full_attention"] * config.get("num_hidden_layers", 0)
        layer_count = sum(layer_type not in ("linear_attention", "conv", "mamba") for layer_type in layer_types)
        head_size = config.get("head_dim") or config.get("hidden_size", 0) // head_count
        return 2 * layer_count * (config.get("num_key_value_heads") or head_count) * head_size

    def count_lora_parameters(self, rank: int, target_modules: Sequence[str] | str | None = None) -> int:
        """Count an adapter's parameters. As in peft, a list holds name suffixes, and a string is a pattern."""
        if self.files.adapter:
            target_modules = _read_json(self.files.adapter / "adapter_config.json").get("target_modules")
        if not target_modules or target_modules == "all-linear":
            pattern = ".*"
        elif isinstance(target_modules, str):
            pattern = target_modules
        else:
            pattern = rf"(.*\.)?({'|'.join(map(re.escape, target_modules))})"
        return rank * sum(sum(shape) for name, shape in self.linear_shapes.items() if re.fullmatch(pattern, name))

    def count_activation_values(self, keeps_all_layers: bool) -> int:
        """Estimate one token's activations from the matrices' widths, as `trainer.micro_batches` does."""
        hidden_size, layer_count = self.config.get("hidden_size", 0), self.config.get("num_hidden_layers", 1)
        width = sum(map(sum, self.linear_shapes.values()))
        if expert_count := self.config.get("num_experts_per_tok"):
            expert_size = self.config.get("moe_intermediate_size") or self.config.get("intermediate_size", 0)
            width += layer_count * expert_count * 3 * (hidden_size + expert_size)
        return (width if keeps_all_layers else layer_count * hidden_size) + 2 * width // layer_count


def read_model_size(model: ModelConfig, allow_torch: bool = False) -> ModelSize:
    """Read the safetensors headers, from disk or by HTTP range requests.

    If that fails, raise `UnknownSizeError`, or with `allow_torch` build the model on the meta device.
    """
    files = model.get_files(weights=False)
    try:
        return ModelSize(files, _read_headers(files))
    except Exception as error:  # the hub client, its transport and safetensors have no common base class
        if not allow_torch:
            raise UnknownSizeError(f"{files.name}: {summarize_error(error)}") from error
    return ModelSize(files, _build_meta_tensors(model, files))


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _read_headers(files: ModelFiles) -> dict[str, StoredTensor]:
    index_path = files.base / "model.safetensors.index.json"
    file_names = set(_read_json(index_path)["weight_map"].values()) if index_path.exists() else {"model.safetensors"}
    _read_json(files.base / "config.json")  # `ModelSize.config` must not fail later

    def read_header(file_name: str) -> dict[str, StoredTensor]:
        if (files.base / file_name).exists() or Path(files.name).is_dir():
            return _read_local_header(files.base / file_name)
        return _fetch_header(files.name, files.base.name, file_name)  # a snapshot is named by its revision

    with ThreadPoolExecutor(8) as executor:
        return {name: tensor for header in executor.map(read_header, file_names) for name, tensor in header.items()}


def _read_local_header(path: Path) -> dict[str, StoredTensor]:
    """The file starts with the header's length in 8 bytes. safetensors' own reader does not give byte counts."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(10**8, path.stat().st_size):  # the format's limit
            raise ValueError(f"{path} is not a safetensors file")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {name: _create_stored_tensor(entry["shape"], entry["data_offsets"]) for name, entry in header.items()}


@cache
def _fetch_header(repository: str, revision: str, file_name: str) -> dict[str, StoredTensor]:
    from huggingface_hub import parse_safetensors_file_metadata

    header = parse_safetensors_file_metadata(repository, file_name, revision=revision, timeout=HEADER_TIMEOUT_SECONDS)
    return {name: _create_stored_tensor(entry.shape, entry.data_offsets) for name, entry in header.tensors.items()}


def _create_stored_tensor(shape: Sequence[int], offsets: Sequence[int]) -> StoredTensor:
    return StoredTensor(tuple(shape), offsets[1] - offsets[0])


def _build_meta_tensors(model: ModelConfig, files: ModelFiles) -> dict[str, StoredTensor]:
    import torch

    with files.translate_errors("its size cannot be derived from config.json"), torch.device("meta"):
        loader, config, _ = resolve_name(model.model_class).get_loader(files)
        hf_model = loader.from_config(config, trust_remote_code=False)
    return {name: StoredTensor(tuple(value.shape), value.nbytes) for name, value in hf_model.named_parameters()}
