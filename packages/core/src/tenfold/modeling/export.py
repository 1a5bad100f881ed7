"""Writes a model, or a LoRA adapter, that transformers, peft and vLLM load unchanged."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tenfold.modeling import fsdp
from tenfold.modeling.language_model import NEW_HEAD, LanguageModel
from tenfold.modeling.lora import ADAPTER_NAME
from tenfold.modeling.sharded_loading import map_stored_keys
from tenfold.modeling.stored_adapter import WEIGHTS_FILE, StoredAdapter, get_stored_key
from tenfold.types.model import ModelFiles

FILE_BYTES = 2**31


def export_model(model: LanguageModel, trained: dict[str, Tensor], directory: Path, dtype: torch.dtype) -> None:
    """`trained` holds the master weights by parameter name. Every rank calls this, and rank 0 writes."""
    if fsdp.is_rank_zero():
        directory.mkdir(parents=True, exist_ok=True)
    head = _gather_tensors({name: value for name, value in trained.items() if name.startswith(NEW_HEAD)}, None)
    if head:
        save_file(head, directory / "head.safetensors")
    trained = {name: value for name, value in trained.items() if not name.startswith(NEW_HEAD)}
    export = _export_adapter if hasattr(model.hf_model, "peft_config") else _export_full_model
    export(model.hf_model, trained, model.config.get_files(), directory, dtype)


def _gather_tensors(tensors: dict[str, Tensor], dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Return the full tensors on the host of rank 0, and nothing on the other ranks."""
    gathered = {}
    for name, tensor in tensors.items():
        full_tensor = fsdp.get_full_tensor(tensor.detach().to(dtype=dtype))
        if fsdp.is_rank_zero():
            gathered[name] = full_tensor.cpu()
    return gathered


def _export_adapter(
    hf_model: Any, trained: dict[str, Tensor], files: ModelFiles, directory: Path, dtype: torch.dtype
) -> None:
    trained = _gather_tensors(trained, dtype)
    if fsdp.is_rank_zero():
        config = hf_model.peft_config[ADAPTER_NAME]
        tensors = {get_stored_key(name): tensor for name, tensor in trained.items()}
        if files.adapter:  # its frozen embeddings and token rows are part of the result
            stored = StoredAdapter(files.adapter)
            config, tensors = stored.config, stored.merge_trained_tensors(hf_model, trained)
        config.base_model_name_or_path = files.name
        config.save_pretrained(directory)
        save_file(tensors, directory / WEIGHTS_FILE, {"format": "pt"})


def _read_unused_tensors(hf_model: Any, files: ModelFiles) -> dict[str, Tensor]:
    """Return the stored tensors that transformers skips but vLLM may read, such as a multi-token prediction head."""
    patterns, tensors = hf_model._keys_to_ignore_on_load_unexpected, {}
    paths_by_key = files.locate_tensors()
    used_keys = map_stored_keys(hf_model, paths_by_key, hf_model._weight_conversions)
    for key, path in paths_by_key.items():
        if key not in used_keys and any(re.search(pattern, key) for pattern in patterns):
            with safe_open(path, framework="pt") as file:
                tensors[key] = file.get_tensor(key)
    return tensors


def _export_full_model(
    hf_model: Any, trained: dict[str, Tensor], files: ModelFiles, directory: Path, dtype: torch.dtype
) -> None:
    parameters = dict(hf_model.named_parameters(remove_duplicate=False))
    buffers = {name: value for name, value in hf_model.state_dict().items() if name not in parameters}
    frozen = {name: value for name, value in hf_model.named_parameters() if not value.requires_grad}
    state = buffers | frozen | trained
    # Sizes come from the full shapes, so that all ranks agree. Only one file's tensors are gathered at a time.
    split = split_state_dict_into_shards_factory(
        state,
        get_storage_size=lambda tensor: tensor.numel() * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )
    weight_map: dict[str, str] = {}
    for file_name, names in split.filename_to_tensors.items():
        tensors = _gather_tensors({name: state[name] for name in names if name in trained}, dtype)
        tensors |= _gather_tensors({name: state[name] for name in names if name not in trained}, None)
        if fsdp.is_rank_zero():
            tensors = {name: value.contiguous() for name, value in revert_weight_conversion(hf_model, tensors).items()}
            if not weight_map:
                tensors |= _read_unused_tensors(hf_model, files)
            save_file(tensors, directory / file_name, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, file_name)  # the conversion may have renamed them
    if fsdp.is_rank_zero():
        if split.is_sharded:
            index_text = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=1)
            (directory / "model.safetensors.index.json").write_text(index_text)
        config = files.load_config()
        config.dtype = dtype
        config.save_pretrained(directory)
        if (files.base / "generation_config.json").exists():
            shutil.copyfile(files.base / "generation_config.json", directory / "generation_config.json")
