"""Checkpoints: written atomically, verified by checksums, and pruned only after a newer one is on disk."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tenfold.utils.errors import require
from tenfold.utils.files import write_directory_atomically

FORMAT_VERSION = 1  # of run directories and checkpoints. A change needs a migration from every earlier one.
KEPT_CHECKPOINT_COUNT = 2  # the older one is the fallback if the newer one is damaged
CHECKPOINT_RECORD_FILE = "checkpoint.json"
DAMAGED_MARKER = ".damaged"  # in a checkpoint that failed verification, which then does not count as kept
KEYS_WITHOUT_CHECKSUMS = {"format", "step", "files", "state"}  # of the records of release 0.1.0


def require_known_format(record: dict[str, Any], path: Path) -> None:
    """Raise TenfoldError if `record`, which was read from `path`, has a newer format than this release reads."""
    require(
        isinstance(record["format"], int) and record["format"] <= FORMAT_VERSION,
        f"{path} has format {record['format']}, and this release reads up to {FORMAT_VERSION}. Upgrade Tenfold.",
    )


@dataclass
class Checkpoint:
    """A verified checkpoint directory, and the JSON `state` that was saved with its weights."""

    path: Path
    step: int
    state: dict[str, Any]


def is_due(period: int, step: int) -> bool:
    """Return whether an action that repeats every `period` steps happens at `step`. A period of 0 disables it."""
    return period > 0 and step % period == 0


def _get_file_sizes(directory: Path) -> dict[str, int]:
    return {str(path.relative_to(directory)): path.stat().st_size for path in directory.rglob("*") if path.is_file()}


def _list_checkpoints(run_directory: Path) -> list[Path]:
    """Return the newest first. A user's copy under another name is neither read nor pruned."""
    return sorted((run_directory / "checkpoints").glob("step-" + "[0-9]" * 8), reverse=True)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_files(directory: Path, names: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor() as executor:
        return dict(zip(names, executor.map(_hash_file, [directory / name for name in names]), strict=True))


def _hash_record(record: dict[str, Any]) -> str:
    """Every later format must keep this definition, so that a damaged format number differs from a newer one."""
    content = {key: value for key, value in record.items() if key != "record_sha256"}
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


@contextmanager
def write_checkpoint(run_directory: Path, step: int, state: dict[str, Any]) -> Iterator[Path]:
    """Yield a directory for the weights. On exit, commit it with `state` as it was on entry, and prune old ones."""
    path = run_directory / "checkpoints" / f"step-{step:08}"
    state = deepcopy(state)
    with write_directory_atomically(path) as directory:
        yield directory
        sizes = _get_file_sizes(directory)
        record = {"format": FORMAT_VERSION, "step": step, "files": sizes, "state": state}
        record = json.loads(json.dumps(record | {"sha256": _hash_files(directory, list(sizes))}))  # as it is read back
        (directory / CHECKPOINT_RECORD_FILE).write_text(json.dumps(record | {"record_sha256": _hash_record(record)}))
    _prune_checkpoints(run_directory, path)


def _prune_checkpoints(run_directory: Path, saved_path: Path) -> None:
    """Delete superseded checkpoints, and the temporary directories that killed processes left."""
    paths = _list_checkpoints(run_directory)
    intact_paths = [path for path in paths if path <= saved_path and not (path / DAMAGED_MARKER).exists()]
    obsolete_paths = list(saved_path.parent.glob(".step-*"))
    if len(intact_paths) >= KEPT_CHECKPOINT_COUNT:
        oldest_kept = intact_paths[KEPT_CHECKPOINT_COUNT - 1]
        obsolete_paths += [path for path in paths if path < oldest_kept]
    for path in obsolete_paths:
        shutil.rmtree(path)


def _read_verified_checkpoint(path: Path) -> Checkpoint:
    """Raise ValueError, or the error of the read that failed, if the checkpoint is damaged."""
    record = json.loads((path / CHECKPOINT_RECORD_FILE).read_bytes())
    if "record_sha256" in record and record["record_sha256"] != _hash_record(record):
        raise ValueError(f"{CHECKPOINT_RECORD_FILE} does not match its checksum")
    require_known_format(record, path)
    if path.name != f"step-{record['step']:08}" or not record["files"].items() <= _get_file_sizes(path).items():
        raise ValueError(f"its step or the sizes of its files do not match {CHECKPOINT_RECORD_FILE}")
    if record.keys() == KEYS_WITHOUT_CHECKSUMS:
        for file in path.rglob("*.safetensors"):
            with safe_open(file, "numpy"):  # validates the header
                pass
    elif "record_sha256" not in record:
        raise ValueError(f"{CHECKPOINT_RECORD_FILE} has no checksum")
    else:
        for name, digest in _hash_files(path, list(record["files"])).items():
            if digest != record["sha256"][name]:
                raise ValueError(f"{name} does not match its checksum")
    return Checkpoint(path, record["step"], record["state"])


def find_latest_checkpoint(
    run_directory: Path, on_damage: Callable[[str], None] = lambda message: None
) -> Checkpoint | None:
    """Return the newest checkpoint that passes verification. `on_damage` gets a message for each one skipped."""
    for path in _list_checkpoints(run_directory):
        try:
            checkpoint = _read_verified_checkpoint(path)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            on_damage(f"The checkpoint {path} is damaged, so it is skipped: {error}")
            with suppress(OSError):
                (path / DAMAGED_MARKER).touch()
        else:
            with suppress(OSError):  # an earlier read error may have been transient
                (path / DAMAGED_MARKER).unlink()
            return checkpoint
    return None
