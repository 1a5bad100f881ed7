"""Parses lists and dicts that were serialized as text."""

import ast
import json
import re
from typing import Any

MAX_LITERAL_CHARACTERS = 2**20  # Python's parser needs about 100 bytes for each character
# A string or a closing brace, and the whitespace that separates it from the next element in a NumPy array's repr.
ARRAY_ELEMENT = re.compile(r"""('(?:[^'\\]|\\.)*+(?:'|$)|"(?:[^"\\]|\\.)*+(?:"|$)|\})(\s+(?=['"{]))?""", re.DOTALL)


def parse_literal(cell: Any) -> Any:
    """Return the list or dict that a string serializes as JSON or as pandas writes it. Other cells are unchanged."""
    if not isinstance(cell, str) or not re.match(r"\s*[\[{(]", cell):
        return cell
    try:
        return json.loads(cell)
    except ValueError, RecursionError:
        if len(cell) > MAX_LITERAL_CHARACTERS:
            return cell
    try:
        value = ast.literal_eval(ARRAY_ELEMENT.sub(_insert_comma, cell.strip()))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return cell
    if isinstance(value, set):
        return sorted(value, key=str)
    if isinstance(value, tuple | list):
        return list(value)
    return value if isinstance(value, dict) else cell


def _insert_comma(match: re.Match[str]) -> str:
    element, separator = match.groups()
    return f"{element}, " if separator else element
