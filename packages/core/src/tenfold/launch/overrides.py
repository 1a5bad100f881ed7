"""Converts Python values to overrides in Hydra's syntax."""

import os
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from numbers import Integral, Real
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from tenfold.utils.errors import TenfoldError, require

Overrides = Mapping[str, Any] | Sequence[str]
# Words that Hydra parses as something other than a string.
RESERVED_WORDS = {"true", "false", "null", "inf", "nan"}


def format_overrides(overrides: Overrides | None) -> list[str]:
    """Return `key=value` strings. A sequence is in Hydra's syntax already, and a mapping's strings are literal."""
    require(not isinstance(overrides, str), f"overrides must be a dict or a list of strings, not {overrides!r}.")
    if isinstance(overrides, Mapping):
        return [f"{key}={format_value(value, key)}" for key, value in overrides.items()]
    return list(overrides or ())


def format_value(value: Any, key: str) -> str:
    """Return text that Hydra parses back to `value`. `key` is for the error message."""
    match value:
        case None:
            return "null"
        case Enum():
            return value.name
        case bool():
            return str(value).lower()
        case Integral():
            return str(int(value))
        case Real():
            return repr(float(value))
        case str() | os.PathLike():
            return _quote_text(os.fspath(value))
        case Mapping():
            entries = (f"{name}:{format_value(element, f'{key}.{name}')}" for name, element in value.items())
            return f"{{{','.join(entries)}}}"
        case list() | tuple() | range():
            return f"[{','.join(format_value(element, key) for element in value)}]"
    raise TenfoldError(
        f"overrides['{key}'] is a {type(value).__name__}, which a config cannot hold. "
        "Pass rows as dataset=, a function as reward=, and a Task as task=."
    )


def _quote_text(text: str) -> str:
    if re.fullmatch(r"[A-Za-z]\w*", text, re.ASCII) and text.lower() not in RESERVED_WORDS:
        return text
    without_interpolation = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(without_interpolation, Quote.single).with_quotes()
