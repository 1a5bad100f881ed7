"""Makes text from data files safe to print."""

import re

# C0 and C1 controls except tab and newline, bidirectional overrides, and unpaired surrogates.
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace each control character by its Python escape, so that a terminal displays it and does not execute it."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
