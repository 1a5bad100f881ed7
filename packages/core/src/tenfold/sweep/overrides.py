"""Parses Hydra overrides, and indexes them by the key that they set."""

from collections.abc import Iterable

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from tenfold.utils.errors import require


def parse_overrides(overrides: Iterable[str]) -> list[Override]:
    """Parse `key=value` strings with Hydra's grammar."""
    return OverridesParser.create().parse_overrides(list(overrides))


def get_override_key(override: str) -> str:
    """Return the key of `key=value`, `+key=value` or `~key`."""
    return override.partition("=")[0].lstrip("+~")


def deduplicate_overrides(overrides: Iterable[str]) -> dict[str, str]:
    """Return the last override of each key, by key, in the order of those last occurrences."""
    override_by_key: dict[str, str] = {}
    for override in overrides:
        key = get_override_key(override)
        override_by_key.pop(key, None)
        override_by_key[key] = override
    return override_by_key


def list_sweep_values(override: Override) -> list[str]:
    """Return the values of `key=a,b` or `key=range(3)`, or an empty list for a plain override."""
    if not override.is_sweep_override():
        return []
    is_discrete = override.is_choice_sweep() or override.is_range_sweep()
    require(is_discrete, f"{override.input_line}: list the values, as in key=a,b or key=range(3).")
    values = list(override.sweep_string_iterator())
    require(values, f"{override.input_line} has no values.")
    return values
