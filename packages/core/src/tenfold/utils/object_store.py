"""Python objects that a config refers to by key, such as a lambda that was passed to `run_experiment`."""

import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from tenfold.utils.errors import TenfoldError, require, summarize_error
from tenfold.utils.object_hash import hash_object

KEY_PATTERN = re.compile(r"python:[0-9a-f]{16}")
# Names the directory from which the jobs of a sweep, which are other processes, load the objects.
DIRECTORY_VARIABLE = "TENFOLD_OBJECT_DIRECTORY"


@dataclass
class StoredObject:
    """An object, and the code whose file reads are inputs of the run."""

    value: Any
    code_objects: set[CodeType]


_objects: dict[str, StoredObject] = {}


def is_object_key(value: Any) -> bool:
    """Return whether a config value has the form of a key from `store_object`."""
    return isinstance(value, str) and bool(KEY_PATTERN.fullmatch(value))


@contextmanager
def store_object(value: Any, dependencies: Any = None) -> Iterator[str]:
    """Yield a key for `load_object`. It changes with the content of `value` and of `dependencies`."""
    digest, code_objects = hash_object((value, dependencies))
    key = f"python:{digest}"
    _objects[key] = StoredObject(value, code_objects)
    try:
        yield key
    finally:
        del _objects[key]


def load_object(key: str) -> StoredObject:
    """Return the object itself in the process that stored it, and a copy in a sweep's job."""
    if key not in _objects:
        directory = os.environ.get(DIRECTORY_VARIABLE)
        require(directory, f"{key} was an object in another Python process. Repeat that call, with the same objects.")
        value = pickle.loads(_get_path(Path(str(directory)), key).read_bytes())
        _objects[key] = StoredObject(value, hash_object(value)[1])
    return _objects[key]


@contextmanager
def export_objects_to(directory: Path) -> Iterator[None]:
    """Make the stored objects available to processes that inherit this one's environment."""
    import cloudpickle

    for key, stored in _objects.items():
        try:
            data = cloudpickle.dumps(stored.value)
        except Exception as error:
            raise TenfoldError(
                "The jobs of a study are separate processes, so its reward and task must be picklable: "
                f"{summarize_error(error)}. Create clients and locks inside the function."
            ) from error
        _get_path(directory, key).write_bytes(data)
    os.environ[DIRECTORY_VARIABLE] = str(directory)
    try:
        yield
    finally:
        del os.environ[DIRECTORY_VARIABLE]


def _get_path(directory: Path, key: str) -> Path:
    return directory / f"{key.partition(':')[2]}.pickle"
