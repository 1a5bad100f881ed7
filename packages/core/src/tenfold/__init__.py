"""Tenfold: the runner, and everything that two papers share."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tenfold.utils.telemetry import OFFLINE_DEFAULTS

if TYPE_CHECKING:
    from tenfold.api import load_run, run_experiment, run_study
    from tenfold.run.result import RunResult, StudyResult
    from tenfold.utils.errors import TenfoldError

__all__ = ["RunResult", "StudyResult", "TenfoldError", "load_run", "run_experiment", "run_study"]

for _name, _value in OFFLINE_DEFAULTS.items():
    os.environ.setdefault(_name, _value)


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that workers, which also import this package, do not load Hydra."""
    if name in __all__:
        return getattr(import_module("tenfold.api"), name)
    raise AttributeError(f"module 'tenfold' has no attribute {name!r}")
