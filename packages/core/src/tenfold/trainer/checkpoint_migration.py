"""Reads checkpoints, including those of release 0.1.0 whose set of trained parameters differs from today's."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from tenfold.modeling.shards import read_shards
from tenfold.utils.errors import require


def read_optimizer_state(state: dict[str, Tensor], directory: Path) -> None:
    """Fill the tensors of `Optimizer.get_state` in place.

    Release 0.1.0 loaded Qwen3.5 as a text-only model, without `language_model.` in its parameter names. It also put
    Gemma's vision and audio towers into the optimizer, where they got no gradient.
    """
    stored_names: set[str] = set()
    for path in directory.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            stored_names.update(file.keys())
    renamed = {
        name if name in stored_names else name.replace("model.language_model.", "model."): tensor
        for name, tensor in state.items()
    }
    stored_count = sum(name.startswith("weight.") for name in stored_names)
    counts = state["counts"]
    if stored_count <= len(counts):
        read_shards(renamed, directory)
        return
    stored_counts = renamed["counts"] = torch.zeros(stored_count, dtype=counts.dtype)
    read_shards(renamed, directory)
    require(
        stored_counts.count_nonzero() <= len(counts),
        f"The checkpoint {directory} has trained parameters that this config does not train. "
        "Restore its train.lora_rank and train.lora_target_modules.",
    )
    counts.fill_(int(state["steps"]))  # the text decoder's parameters got a gradient at every step
