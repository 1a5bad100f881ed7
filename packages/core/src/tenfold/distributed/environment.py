"""Temporary changes to this process's environment variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set `variables` (None unsets one), and restore only those on exit, so that other threads' changes remain."""
    previous = {name: os.environ.get(name) for name in variables}
    try:
        _update_environment(variables)
        yield
    finally:
        _update_environment(previous)


def _update_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
