"""An adapter that peft saved: its LoRA weights, and the base weights that it replaces.

Saved embeddings, `modules_to_save` and `trainable_token_indices` all become plain parameters of the base model, so
the LM head, FSDP and compiled layers meet none of peft's wrappers.
"""

import re
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from tenfold.modeling import fsdp
from tenfold.modeling.lora import ADAPTER_NAME, add_adapter
from tenfold.utils.errors import require

WEIGHTS_FILE = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."
TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"


def get_stored_key(parameter_name: str) -> str:
    """Return the key under which peft's files store a parameter."""
    return KEY_PREFIX + parameter_name.replace(f".{ADAPTER_NAME}", "")


def get_base_name(key: str) -> str:
    """Remove the names of peft's wrappers from a stored key or a parameter's name."""
    return re.sub(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)", "", key.removeprefix(KEY_PREFIX))


def targets_text_only_class(directory: Path) -> bool:
    """Return whether a multimodal model's adapter was trained on the class that holds only the text decoder."""
    with safe_open(directory / WEIGHTS_FILE, framework="pt") as file:
        return any(key.startswith(f"{KEY_PREFIX}model.layers.") for key in file.keys())  # noqa: SIM118


class StoredAdapter:
    """A LoRA adapter on disk, in peft's format."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.config = directory, PeftConfig.from_pretrained(str(directory))
        is_lora = isinstance(self.config, LoraConfig) and not self.config.use_dora
        require(is_lora, f"model.name: {directory} is not a plain LoRA adapter. Merge it into its model first.")
        self.tensors = load_file(directory / WEIGHTS_FILE)
        # The stored tensors that are no LoRA weights, by the name of the base model's parameter.
        self.replacements = {
            get_base_name(key): tensor
            for key, tensor in self.tensors.items()
            if not re.search(rf"lora_|\.original_module\.|{TOKEN_ROWS_SUFFIX}$", key)
        }

    def changes_base_weights(self, base_directory: Path) -> bool:
        """peft also saves unchanged embeddings, whenever LoRA targets them."""
        if self.config.modules_to_save or self.config.trainable_token_indices:
            return True
        for path in base_directory.glob("model*.safetensors"):
            with safe_open(path, framework="pt") as file:
                for name in self.replacements.keys() & set(file.keys()):
                    if not torch.equal(file.get_tensor(name).bfloat16(), self.replacements[name].bfloat16()):
                        return True
        return False

    def merge_trained_tensors(self, hf_model: Any, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the stored tensors with the `trained` values, which are keyed by parameter name."""
        trained_by_parameter = {hf_model.get_parameter(name): tensor for name, tensor in trained.items()}
        values = {
            get_base_name(get_stored_key(name)): trained_by_parameter[parameter]
            for name, parameter in hf_model.named_parameters(remove_duplicate=False)
            if parameter in trained_by_parameter
        }
        # Tied parameters have several keys, and safetensors refuses tensors that share memory.
        return {key: values.get(get_base_name(key), tensor).clone() for key, tensor in self.tensors.items()}

    def is_saved_module(self, parameter_name: str) -> bool:
        """Whether the parameter is inside one of `modules_to_save`, which peft trains and unties."""
        parts = parameter_name.split(".")
        parents = [".".join(parts[:length]) for length in range(1, len(parts))]
        return any(parent.endswith(tuple(self.config.modules_to_save or ())) for parent in parents)

    def attach(self, hf_model: Any) -> None:
        """Give `hf_model` the adapter's structure: resized or untied embeddings, and LoRA layers."""
        names = {module: f"{name}.weight" for name, module in hf_model.named_modules()}
        embeddings = hf_model.get_input_embeddings(), hf_model.get_output_embeddings()
        input_name, output_name = (names[module] for module in embeddings)
        stored = [self.replacements[name] for name in (input_name, output_name) if name in self.replacements]
        if stored and len(stored[0]) != len(embeddings[0].weight):
            hf_model.resize_token_embeddings(len(stored[0]), mean_resizing=False)
        output_layer = hf_model.get_output_embeddings()
        is_tied = output_layer.weight is hf_model.get_input_embeddings().weight
        keeps_tying = getattr(self.config, "ensure_weight_tying", False)
        if is_tied and not keeps_tying and any(map(self.is_saved_module, (input_name, output_name))):
            output_layer.weight = nn.Parameter(output_layer.weight.detach().clone(), requires_grad=False)
        parameters = dict(hf_model.named_parameters(remove_duplicate=False))
        unknown = sorted(self.replacements.keys() - parameters.keys())
        require(
            not unknown, f"model.name: the adapter in {self.directory} has weights of another model: {unknown[:3]}."
        )
        lora_config = deepcopy(self.config)
        lora_config.modules_to_save = lora_config.trainable_token_indices = None
        lora_config.ensure_weight_tying = keeps_tying and not self.config.modules_to_save
        excluded = [name.rpartition(".")[0] for name in parameters if self.is_saved_module(name)]
        lora_config.exclude_modules = lora_config.exclude_modules or excluded or None
        add_adapter(hf_model, lora_config)

    def load_weights(self, hf_model: Any) -> None:
        for name, parameter in hf_model.named_parameters(remove_duplicate=False):
            base_name = get_base_name(name)
            if "lora_" in name:
                key = get_stored_key(name)
                require(key in self.tensors, f"model.name: the adapter in {self.directory} has no weight {name}.")
                fsdp.assign_full_tensor(parameter, self.tensors[key])
            elif base_name in self.replacements:
                fsdp.assign_full_tensor(parameter, self.replacements[base_name])
        for key, rows in self.tensors.items():
            if key.endswith(TOKEN_ROWS_SUFFIX):
                self._load_token_rows(hf_model, key.removeprefix(KEY_PREFIX).removesuffix(TOKEN_ROWS_SUFFIX), rows)

    def _load_token_rows(self, hf_model: Any, module_name: str, rows: Tensor) -> None:
        indices = self.config.trainable_token_indices
        if isinstance(indices, dict):  # a tied head has no entry of its own
            indices = next((value for name, value in indices.items() if module_name.endswith(name)), None)
        if indices:
            parameter = hf_model.get_submodule(module_name).weight
            weight = fsdp.get_full_tensor(parameter).detach().cpu()
            fsdp.assign_full_tensor(parameter, weight.index_copy(0, torch.tensor(indices), rows.to(weight.dtype)))
