"""Serializes Python values to JSON data, so that a test compares them in a process that never ran the program."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, KeysView
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

SCALARS = {type(None), bool, int, float, str}
COLLECTIONS = (list, tuple, set, frozenset, deque)
BUILDERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (*COLLECTIONS, dict, bytes, bytearray, Decimal)},
    **{kind.__name__: lambda parts, kind=kind: kind(*parts) for kind in (complex, range, Fraction, timedelta)},
    **{kind.__name__: lambda pairs, kind=kind: kind(dict(pairs)) for kind in (Counter, OrderedDict)},
    "defaultdict": lambda pairs: defaultdict(None, pairs),
    **{kind.__name__: kind.fromisoformat for kind in (date, datetime)},
}


def encode_value(value: Any, fallback: Callable[[Any], Any]) -> Any:
    """Convert `value` to JSON data. A subclass becomes its base type, and so loses overrides such as `__eq__`.

    `fallback` encodes a value of any unsupported type.
    """

    def encode_items(values: Any) -> list[Any]:
        return [item if type(item) in SCALARS else encode_value(item, fallback) for item in values]

    if value is None or isinstance(value, bool | int | float | str):
        return value  # JSON writes the base type's value
    if isinstance(value, dict):
        mapping = next(kind for kind in (Counter, OrderedDict, defaultdict, dict) if isinstance(value, kind))
        return {mapping.__name__: [encode_items(pair) for pair in value.items()]}
    for kind in COLLECTIONS:
        if isinstance(value, kind):
            return encode_items(value) if kind is list else {kind.__name__: encode_items(value)}
    match value:
        case bytes() | bytearray():
            return {"bytes" if isinstance(value, bytes) else "bytearray": list(value)}
        case complex():
            return {"complex": [value.real, value.imag]}
        case range():
            return {"range": [value.start, value.stop, value.step]}
        case Fraction():
            return {"Fraction": value.as_integer_ratio()}
        case Decimal():
            return {"Decimal": str(value)}
        case date():
            return {"datetime" if isinstance(value, datetime) else "date": value.isoformat()}
        case timedelta():
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, KeysView):
        return {"set": encode_items(value)}
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return encode_value(value.item(), fallback)
    return fallback(value)


def decode_value(data: Any, fallback: Callable[[str, Any], Any]) -> Any:
    """Invert `encode_value`. `fallback(tag, payload)` decodes what the encoder's fallback produced."""
    if isinstance(data, list):
        return [item if type(item) in SCALARS else decode_value(item, fallback) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, payload),) = data.items()
    payload = decode_value(payload, fallback)
    return BUILDERS[tag](payload) if tag in BUILDERS else fallback(tag, payload)
