"""Crash-safe file operations: a process that is killed at any point leaves readable files."""

import json
import os
import re
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tenfold.utils.errors import TenfoldError


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock_directory(directory: Path, error_message: str) -> AbstractContextManager[Any]:
    """Create and lock `directory`, or raise `TenfoldError(error_message)`. The lock ends with its process."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout:
        raise TenfoldError(error_message) from None


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    """Replace the file at `path` by renaming a complete temporary file."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines([text] if isinstance(text, str) else text)
        _flush(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` as JSON, atomically."""
    write_atomically(path, json.dumps(value, indent=1) + "\n")


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, which replaces `path` after the block succeeds and its files are synced."""
    temporary_path, backup_path = path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.old")
    shutil.rmtree(temporary_path, ignore_errors=True)
    temporary_path.mkdir(parents=True)
    try:
        yield temporary_path
        for item in [*temporary_path.rglob("*"), temporary_path]:
            _flush(item)
        if path.exists():
            shutil.rmtree(backup_path, ignore_errors=True)
            path.rename(backup_path)
        temporary_path.rename(path)
        _flush(path.parent)
        shutil.rmtree(backup_path, ignore_errors=True)
    except Exception as error:
        # safetensors and tokenizers report a full disk in this form, not as an OSError.
        if match := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(path)) from error
        raise
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def format_jsonl(rows: Iterable[dict[str, Any]]) -> str:
    """Serialize `rows` as JSON Lines."""
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def append_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Append all `rows` or none. After a partial line from a full disk, the next row would corrupt the file."""
    path.touch()
    size = path.stat().st_size
    try:
        with path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(format_jsonl(rows))
        _flush(path)
    except OSError:
        os.truncate(path, size)
        raise


def read_jsonl(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of a JSON Lines file that Tenfold wrote, ignoring a partial last line and a missing file."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def read_jsonl_tail(path: Path, count: int) -> list[dict[str, Any]]:
    """Return the last `count` rows of `read_jsonl(path)`, without parsing the others."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        complete_lines = (line for line in file if line.endswith(b"\n"))
        return [json.loads(line) for line in deque(complete_lines, maxlen=count)]


def truncate_partial_line(path: Path) -> None:
    """Remove a last line without a newline, which a killed process can leave. Create the file if it is missing."""
    path.touch()
    with path.open("r+b") as file:
        file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
