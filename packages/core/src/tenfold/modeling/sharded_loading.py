"""Reads a transformers checkpoint into a sharded model, one tensor at a time. Each rank reads its own rows."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tenfold.modeling import fsdp
from tenfold.types.model import ModelFiles
from tenfold.utils.errors import require


def map_stored_keys(
    hf_model: Any, keys: Iterable[str], transforms: list[Any]
) -> dict[str, tuple[str, str | None, Any]]:
    """For each stored key that the model uses, return its weight's name, and any pattern and converter that match."""
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    converter_by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state, mapping = hf_model.state_dict(), {}
    for key in sorted(keys, key=dot_natural_key):  # expert 2 precedes expert 10
        name, pattern = rename_source_key(key, renamings, converters, hf_model.base_model_prefix, state)
        if name in state:
            mapping[key] = name, pattern, converter_by_pattern.get(pattern)
        elif key in state:
            mapping[key] = key, None, None
    return mapping


@dataclass
class _WeightSource:
    """The stored tensors from which transformers computes one weight, or several that are stored fused."""

    converter: Any  # a `WeightConverter`, or None if one stored tensor is used unchanged
    keys_by_pattern: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def stacks_experts(self) -> bool:
        """Whether row i of the weight consists of the i-th stored tensor of each pattern."""
        first, *others = self.converter.operations
        keeps_rows = all(isinstance(operation, Concatenate) and operation.dim > 0 for operation in others)
        return isinstance(first, MergeModulelist) and first.dim == 0 and keeps_rows


class ShardedWeightReader:
    """Applies the renamings and conversions of `from_pretrained`. Create it before adding an adapter."""

    def __init__(self, hf_model: Any, files: ModelFiles, key_mapping: dict[str, str] | None) -> None:
        self.hf_model, self.files = hf_model, files
        self.paths_by_key = files.locate_tensors()
        transforms = get_model_conversion_mapping(hf_model, key_mapping)
        self.sources: dict[str, _WeightSource] = {}
        for key, (name, pattern, converter) in map_stored_keys(hf_model, self.paths_by_key, transforms).items():
            self.sources.setdefault(name, _WeightSource(converter)).keys_by_pattern[pattern].append(key)
        # `from_pretrained` sets this too. An export reverts these transforms, and so has the checkpoint's layout.
        hf_model._weight_conversions = [transform for transform in transforms if transform.was_used()]

    @torch.no_grad()
    def read_weights(self, targets: dict[str, Tensor]) -> list[str]:
        """Fill `targets`, which are keyed by their names in the stock model. Return the names that the files lack."""
        pending = dict(targets)
        with self.files.translate_errors("its weights cannot be read"), ExitStack() as stack:
            handles = {path: stack.enter_context(safe_open(path, "pt")) for path in set(self.paths_by_key.values())}
            slices = {key: handles[path].get_slice(key) for key, path in self.paths_by_key.items()}
            for name, target in targets.items():
                source_name = next((alias for alias in self._list_aliases(name) if alias in self.sources), None)
                if source_name is None or name not in pending:
                    continue
                source, rows = self.sources[source_name], fsdp.get_local_rows(target)
                if not source.converter:
                    stored = slices[source.keys_by_pattern[None][-1]]
                    self._require_shape(name, stored.get_shape(), target.shape)
                    fsdp.get_local_tensor(pending.pop(name)).copy_(stored[rows] if target.ndim else stored[...])
                elif source.stacks_experts:
                    self._read_experts(source_name, slices, pending.pop(name))
                else:
                    for converted_name, value in self._convert_tensors(source_name, slices, slice(None)).items():
                        if converted_name in pending:
                            self._require_shape(converted_name, value.shape, pending[converted_name].shape)
                            fsdp.assign_full_tensor(pending.pop(converted_name), value)
        return list(pending)

    def _list_aliases(self, name: str) -> list[str]:
        """Return `name` and the names that are tied to it, of which a checkpoint stores only one."""
        return [
            name,
            *(other for pair in self.hf_model.all_tied_weights_keys.items() if name in pair for other in pair),
        ]

    def _read_experts(self, name: str, slices: dict[str, Any], target: Tensor) -> None:
        source, local = self.sources[name], fsdp.get_local_tensor(target)
        counts = [len(source.keys_by_pattern[pattern]) for pattern in source.converter.source_patterns]
        require(
            set(counts) == {len(target)},
            f"model.name: the files of {self.files.name} have {min(counts)} of the {len(target)} experts of {name}.",
        )
        if len(local):  # there may be more ranks than experts
            value = self._convert_tensors(name, slices, fsdp.get_local_rows(target))[name]
            self._require_shape(name, [len(target), *value.shape[1:]], target.shape)
            local.copy_(value)

    def _convert_tensors(self, name: str, slices: dict[str, Any], selection: slice) -> dict[str, Tensor]:
        """Run the converter of `name` on the `selection` of each pattern's stored tensors."""
        converter = deepcopy(self.sources[name].converter)
        for pattern, keys in self.sources[name].keys_by_pattern.items():
            for key in keys[selection]:
                converter.add_tensor(name, key, pattern, slices[key][...])
        values = converter.convert(name, model=self.hf_model, config=self.hf_model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in values.items()}

    def _require_shape(self, name: str, actual: Iterable[int], expected: Iterable[int]) -> None:
        require(
            list(actual) == list(expected),
            f"model.name: {self.files.name} stores {name} with shape {list(actual)}, "
            f"but its config.json implies {list(expected)}.",
        )
