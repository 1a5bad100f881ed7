"""Formats numbers and names for the report."""

from collections.abc import Sequence

MISSING = "-"


def format_number(value: float | None, sign: bool = False) -> str:
    """Use three decimals, or scientific notation for very small and large values. `sign` shows a plus sign."""
    if value is None:
        return MISSING
    precision = ".2e" if 1e-12 < abs(value) < 0.0005 or abs(value) >= 1e6 else ".3f"
    return f"{value:{'+' if sign else ''}z{precision}}"


def format_interval(bounds: Sequence[float] | None, sign: bool = False) -> str:
    """Format as `[0.400, 0.600]`."""
    return f"[{format_number(bounds[0], sign)}, {format_number(bounds[1], sign)}]" if bounds else MISSING


def format_p_value(p_value: float | None, include_name: bool = False) -> str:
    """Format as `0.012` or, with `include_name`, as `p = 0.012`."""
    if p_value is None:
        return MISSING
    if p_value < 0.001:
        return "p < 0.001" if include_name else "<0.001"
    return f"p = {p_value:.3f}" if include_name else f"{p_value:.3f}"


def format_duration(seconds: float | None) -> str:
    """Format in seconds, minutes or hours."""
    if seconds is None:
        return MISSING
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_quantity(value: float | None) -> str:
    """Abbreviate a large count, as in `12.0k`."""
    if value is None:
        return MISSING
    for scale, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= scale:
            return f"{value / scale:.1f}{suffix}"
    return f"{value:.0f}"


def format_count(count: int, noun: str) -> str:
    """Format as `1 seed` or `3 seeds`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def replace_unprintable(text: str) -> str:
    """Replace line breaks and control characters by spaces, as they would break a table or control a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` but keep its end, which is often the most informative part of a name or a completion."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-(max_length // 2) :]}"
