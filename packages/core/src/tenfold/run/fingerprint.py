"""Hashes everything that a result depends on: the settings, the user's files and the source code."""

import dataclasses
import hashlib
import json
import os
import subprocess
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tenfold.utils.data_files import expand_pattern
from tenfold.utils.imports import find_imported_files
from tenfold.utils.opened_files import hash_input
from tenfold.utils.redaction import redact_values
from tenfold.utils.registry import get_registered_name

WEIGHT_SAMPLE_BYTES = 2**16
DATA_KEYS, MODEL_KEYS = ("path", "hub.name", "responses"), ("model.name", ".model")
IGNORED_DATA_DIRECTORIES = (".git", ".cache", "__pycache__")  # subdirectories of a data directory
# Code that cannot change a result, and config files, whose composed values are in the settings.
UNHASHED_SOURCE_DIRECTORIES = ("report", "sweep", "cli", "conf", "studies")


@dataclasses.dataclass
class Fingerprint:
    """A run's inputs, as stored in run.json. A run resumes or counts as finished only if they are unchanged."""

    settings: dict[str, Any]  # config values by dotted key
    files: dict[str, str]  # content hashes, by the config key that names the files
    source: str  # the hash of the source code of every package in use
    opened_files: dict[str, str] = dataclasses.field(default_factory=dict)  # hashes by path, known after a run

    def __post_init__(self) -> None:
        """Replace class paths by registered names. This also migrates the records of release 0.1.0."""
        self.settings = {
            key: get_registered_name(value) if key.endswith("_target_") else value
            for key, value in self.settings.items()
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], instance: Any) -> Fingerprint:
        """Compute the fingerprint of a resolved `config`. `instance` is the experiment that it instantiates."""
        settings = dict(_iterate_settings(config, instance))
        files = {key: _hash_files(paths) for key, paths in find_input_files(settings).items()}
        if task := getattr(instance, "task", None):
            files |= {f"task.{key}": _hash_files(paths) for key, paths in task.list_input_files().items()}
        packages = {value.partition(".")[0] for key, value in settings.items() if key.endswith("_target_")}
        return cls(redact_values(settings), files, _hash_source(frozenset({"tenfold", *packages})))

    def list_changes_since(self, old: Fingerprint) -> list[str]:
        """Describe each input that differs from `old`."""
        changes = [
            f"{key}: {old.settings.get(key)} -> {self.settings.get(key)}"
            for key in sorted(old.settings | self.settings)
            if old.settings.get(key) != self.settings.get(key)
        ]
        changes += [
            f"the contents of {self.settings.get(key, 'its files')} ({key})"
            for key in sorted(old.files | self.files)
            if old.files.get(key) != self.files.get(key) and old.settings.get(key) == self.settings.get(key)
        ]
        changes += [
            f"the contents of {path}" for path, digest in old.opened_files.items() if hash_input(Path(path)) != digest
        ]
        if self.source != old.source:
            changes.append("the source code")
        return changes


def find_input_files(settings: dict[str, Any]) -> dict[str, list[Path]]:
    """Return the local files that each setting names, as a file, a directory or a glob pattern."""
    files = {}
    for key, value in settings.items():
        is_data = key.endswith(DATA_KEYS)
        if (is_data or key.endswith(MODEL_KEYS)) and value and isinstance(value, str):
            path = Path(value).expanduser()
            path = path / "final" if (path / "run.json").exists() else path
            if matches := expand_pattern(path):
                files[key] = [file for match in matches for file in _list_files(match, recursive=is_data)]
    return files


def compute_short_hash(value: Any) -> str:
    """Hash JSON data to the 8 hexadecimal digits that end a default directory name."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _iterate_settings(node: dict[str, Any], instance: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted keys and values. Fields with `compare=False` may change on resume, so they are skipped."""
    fields = dataclasses.fields(instance) if dataclasses.is_dataclass(instance) else ()
    ignored_keys = {field.name for field in fields if not field.compare}
    for key, value in node.items():
        if key in ignored_keys:
            continue
        if isinstance(value, dict):
            child = instance.get(key) if isinstance(instance, dict) else getattr(instance, str(key), None)
            yield from _iterate_settings(value, child, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _list_files(path: Path, recursive: bool) -> list[Path]:
    """List a directory's files, or one file. A Python file includes the sibling modules that it imports."""
    if path.is_dir():
        files = []
        for directory, subdirectories, names in path.walk(follow_symlinks=True):
            is_output = directory != path and bool({"run.json", "sweep.json"} & set(names))
            if is_output:
                subdirectories.clear()
                continue
            subdirectories[:] = [name for name in subdirectories if recursive and name not in IGNORED_DATA_DIRECTORIES]
            files += [directory / name for name in names if (directory / name).is_file()]
        return sorted(files)
    files, directory = [path], path.resolve().parent
    for file in files:
        if file.suffix == ".py":
            modules = dict.fromkeys(find_imported_files(file.resolve(), file.read_bytes(), [directory]))
            files += [module for module in modules if module not in files]
    return files


def _hash_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            if path.suffix == ".safetensors":  # training changes all weights, so hashing a sample of them suffices
                size = path.stat().st_size
                for offset in range(0, size, max(WEIGHT_SAMPLE_BYTES, size // 64)):
                    digest.update(os.pread(file.fileno(), WEIGHT_SAMPLE_BYTES, offset))
            else:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12]


@cache
def _hash_source(packages: frozenset[str]) -> str:
    paths = []
    for spec in filter(None, map(find_spec, sorted(packages))):
        for directory in map(Path, spec.submodule_search_locations or []):
            source_files = [*directory.rglob("*.py"), *directory.rglob("*.yaml")]
            paths += sorted(
                path for path in source_files if path.relative_to(directory).parts[0] not in UNHASHED_SOURCE_DIRECTORIES
            )
        if spec.submodule_search_locations is None and spec.has_location:
            paths.append(Path(str(spec.origin)))
    return _hash_files(paths)


def get_git_commit() -> str | None:
    """Return the commit of the checkout that Tenfold runs from, or None for an installed wheel."""

    def run_git(*arguments: str) -> str:
        return subprocess.check_output(
            ["git", *arguments], cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL
        )

    try:
        run_git("ls-files", "--error-unmatch", Path(__file__).name)
        return run_git("describe", "--always", "--dirty", "--abbrev=12", "--exclude=*").strip()
    except OSError, subprocess.CalledProcessError:
        return None
