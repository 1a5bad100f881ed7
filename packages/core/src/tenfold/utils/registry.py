"""The registered names of config classes. They identify a class in fingerprints, so a class can move freely."""

import json
from pathlib import Path

# In each package: the import paths that its classes had in release 0.1.0, whose run records contain those paths.
FORMER_TARGETS_FILE = "format_1_targets.json"

_name_by_target: dict[str, str] = {}


def add_target(target: str, name: str) -> None:
    """Record that the class with the import path `target` is registered as `name`."""
    _name_by_target[target] = name


def load_former_targets(package_directory: Path) -> None:
    """Record the registered names of the import paths in the package's FORMER_TARGETS_FILE."""
    if (path := package_directory / FORMER_TARGETS_FILE).exists():
        _name_by_target.update(json.loads(path.read_bytes()))


def get_registered_name(target: str) -> str:
    """Return `group/name` for the import path `target`, or `target` itself if its class is not registered."""
    return _name_by_target.get(target, target)
