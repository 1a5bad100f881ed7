"""Rejects config keys that no dataclass field reads, and suggests the nearest valid key."""

import dataclasses
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from tenfold.utils.errors import TenfoldError


def find_nearest_key(key: str, valid_keys: Iterable[str]) -> str | None:
    """Return the valid key that abbreviates `key` (`lr` for `learning_rate`), or else the most similar one."""
    valid_keys, words = list(valid_keys), key.lower().split("_")
    initials = "".join(word[:1] for word in words)
    if len(words) > 1 and initials in valid_keys:
        return initials
    matches = get_close_matches(key, valid_keys, n=1) or [word for word in reversed(words) if word in valid_keys]
    return next(iter(matches or get_close_matches(key, valid_keys, n=1, cutoff=0)), None)


def describe_unknown_key(full_key: str, valid_keys: Iterable[str], other_keys: Iterable[str] = ()) -> str:
    """Return an error message. `valid_keys` are the siblings of `full_key`, and `other_keys` all keys of the config."""
    parent, _, key = full_key.rpartition(".")
    valid_keys = [name for name in valid_keys if name != "_target_"]
    same_name = sorted((other for other in other_keys if other.rpartition(".")[2] == key), key=len)
    nearest = find_nearest_key(key, valid_keys)
    if not same_name and nearest is None:
        return f"There is no key '{full_key}'. '{parent}' takes no keys."
    suggestion = same_name[0] if same_name else nearest
    return f"There is no key '{full_key}'. Did you mean '{suggestion}'? The keys there are: {', '.join(valid_keys)}."


def reject_unknown_keys(config: DictConfig) -> None:
    """Raise TenfoldError for a key that is no dataclass field. Hydra's `+KEY=VALUE` would accept it silently."""
    nodes = list(_iterate_structured_nodes(config, ""))
    for prefix, node, field_names in nodes:
        for key in node:
            if key not in field_names:
                all_keys = [f"{other}{name}" for other, _, names in nodes for name in names if name != "_target_"]
                raise TenfoldError(describe_unknown_key(f"{prefix}{key!s}", field_names, all_keys))


def _iterate_structured_nodes(node: Any, prefix: str) -> Iterator[tuple[str, DictConfig, list[str]]]:
    if isinstance(node, DictConfig):
        if dataclasses.is_dataclass(schema := OmegaConf.get_type(node)):
            yield prefix, node, [field.name for field in dataclasses.fields(schema)]
        keys: Iterable[Any] = node.keys()
    else:
        keys = range(len(node)) if isinstance(node, ListConfig) else ()
    for key in keys:
        if not OmegaConf.is_missing(node, key) and not OmegaConf.is_interpolation(node, key):
            yield from _iterate_structured_nodes(node[key], f"{prefix}{key}.")
