"""Resolves a path, a directory or a glob pattern to data files, and assigns a directory's files to splits."""

import glob
import re
from compression import bz2, gzip, lzma, zstd
from pathlib import Path
from typing import Any

JSON, DELIMITED = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".txt")
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")  # written by `datasets`
SPLIT_BY_WORD = {"train": "train", "training": "train", "test": "test", "testing": "test", "eval": "test"}
SPLIT_BY_WORD |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


def get_format(path: Path) -> str:
    """Return the suffix that names the format, ignoring a compression suffix."""
    return (Path(path.stem) if path.suffix.lower() in OPENERS else path).suffix.lower()


def is_table(path: Path) -> bool:
    """Return whether a file in a data directory is a table. A .txt file there is more likely a license."""
    return get_format(path) in {*JSON, *DELIMITED, ".parquet", ".xlsx"} - {".txt"}


def is_saved_dataset(path: Path) -> bool:
    """Return whether `path` is the output directory of `datasets.Dataset.save_to_disk`."""
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def get_natural_sort_key(value: object) -> list[tuple[str, int, str]]:
    """Order `part-2` before `part-10`."""
    return [(text, len(digits), digits) for text, digits in re.findall(r"(\D*)0*(\d*)", str(value))]


def expand_pattern(path: Path) -> list[Path]:
    """Return `path` if it exists, and otherwise the paths that match it as a glob pattern."""
    if path.exists():
        return [path]
    return sorted(map(Path, glob.glob(str(path), recursive=True)), key=get_natural_sort_key)  # noqa: PTH207


def list_data_files(path: Path) -> list[Path]:
    """Return the files and saved data sets that a file, directory or glob pattern contains."""
    if path.is_file() or is_saved_dataset(path):
        return [path]
    entries = sorted(path.iterdir(), key=get_natural_sort_key) if path.is_dir() else expand_pattern(path)
    data_files: list[Path] = []
    for entry in entries:
        if entry.name.startswith((".", "~$")) or entry.name in METADATA_FILES or (entry / "run.json").exists():
            continue
        if entry.is_dir() or is_table(entry) or get_format(entry) == get_format(path) != "":
            data_files += list_data_files(entry)
    return list(dict.fromkeys(data_files))


def group_by_split(directory: Path) -> dict[str | None, list[Path]]:
    """Group the data files by the split that their relative path names. The key None holds the other files."""
    files_by_split: dict[str | None, list[Path]] = {}
    for file in list_data_files(directory) if directory.is_dir() else []:
        words = re.findall("[a-z]+", str(file.relative_to(directory)).lower())
        split = next((SPLIT_BY_WORD[word] for word in reversed(words) if word in SPLIT_BY_WORD), None)
        files_by_split.setdefault(split, []).append(file)
    return files_by_split
