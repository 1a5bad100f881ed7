"""An in-memory snapshot of a repository. The tools read nothing else, so no path can escape the repository."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tenfold.tasks.tools.retrieval import BM25Index
from tenfold.utils.errors import require

ROOT = "/repo"  # the root path that the model sees, regardless of the real directory
MAX_FILES, MAX_FILE_BYTES, MAX_BYTES = 200_000, 2**21, 2**30
PASSAGE_LINES = 30
EXCLUDED_NAMES = ("__pycache__", "node_modules")


class Passage(NamedTuple):
    """An inclusive range of 1-based lines in the file at the virtual path `path`."""

    path: str
    first: int
    last: int

    def __str__(self) -> str:
        location = f"{self.path.removeprefix(ROOT + '/')}:{self.first}"
        return f"{location}-{self.last}" if self.last > self.first else location


class Repository:
    """The files under `directory`. Hidden and git-ignored files are excluded, since they may contain secrets."""

    def __init__(self, directory: Path) -> None:
        require(directory.is_dir(), f"task.root: there is no directory {directory}.")
        self.directory = directory.resolve()

    @cached_property
    def files(self) -> dict[str, Path]:
        """The real path of each file, by its virtual path under `ROOT`."""
        targets = {}
        for file in self._walk_files():
            targets[file] = file.resolve() if file.is_symlink() else file
            require(len(targets) <= MAX_FILES, f"task.root: {self.directory} has over {MAX_FILES:,} files.")
        # A symbolic link is included only if its target is.
        files = {
            _to_virtual_path(file.relative_to(self.directory)): target
            for file, target in targets.items()
            if target in targets
        }
        require(files, f"task.root: {self.directory} contains no files.")
        return dict(sorted(files.items()))

    def _walk_files(self) -> Iterator[Path]:
        ancestors = [self.directory, *self.directory.parents]
        git_root_index = next((index for index, path in enumerate(ancestors) if (path / ".git").exists()), 0)
        ignore_specs = {path: spec for path in ancestors[: git_root_index + 1] if (spec := _load_ignore_rules(path))}

        def is_ignored(path: Path, suffix: str = "") -> bool:
            """Apply the innermost rule that matches `path`. The `suffix` of a directory is a slash."""
            for parent in path.parents if ignore_specs else ():
                if parent in ignore_specs:
                    match = ignore_specs[parent].check_file(path.relative_to(parent).as_posix() + suffix)
                    if match.include is not None:
                        return match.include
            return False

        # The outer rules do not apply to a root that git itself ignores, such as an installed package.
        if any(is_ignored(path, "/") for path in ancestors[:git_root_index]):
            ignore_specs.clear()
        for current, subdirectories, file_names in os.walk(self.directory):  # does not follow directory links
            directory = Path(current)
            if spec := _load_ignore_rules(directory):
                ignore_specs[directory] = spec
            is_run_directory = {"run.json", "config.yaml"} <= set(file_names)
            if "pyvenv.cfg" in file_names or is_run_directory:
                subdirectories.clear()
                continue
            subdirectories[:] = [
                name for name in filter(_is_visible, subdirectories) if not is_ignored(directory / name, "/")
            ]
            paths = (directory / name for name in filter(_is_visible, file_names))
            yield from (path for path in paths if not is_ignored(path) and path.is_file())

    @cached_property
    def readable_files(self) -> dict[str, Path]:
        """The entries of `files` that have read permission and at most `MAX_FILE_BYTES`."""
        sizes = {path: file.stat().st_size for path, file in self.files.items() if os.access(file, os.R_OK)}
        sizes = {path: size for path, size in sizes.items() if size <= MAX_FILE_BYTES}
        require(sum(sizes.values()) <= MAX_BYTES, f"task.root: {self.directory} has over 1 GiB of files.")
        return {path: self.files[path] for path in sizes}

    @cached_property
    def texts(self) -> dict[str, str]:
        """The contents of the readable files that are not binary."""
        return {path: text for path, file in self.readable_files.items() if "\0" not in (text := _read_text(file))}

    @cached_property
    def children(self) -> dict[str, list[str]]:
        """The entries of each directory. Subdirectories end in a slash."""
        children: dict[str, dict[str, None]] = {}
        for path in self.files:
            while path != ROOT + "/":
                parent = posixpath.dirname(path.rstrip("/"))
                children.setdefault(parent, {})[path] = None
                path = parent + "/"
        return {directory: list(entries) for directory, entries in children.items()}

    def get_lines(self, path: str) -> list[str]:
        """Return the lines of a file, split at line feeds only, so that line numbers match an editor's."""
        return self.texts[path].removesuffix("\n").split("\n")

    def format_passage(self, passage: Passage) -> str:
        """Format the lines of `passage` with their line numbers."""
        lines = self.get_lines(passage.path)[passage.first - 1 : passage.last]
        return "\n".join(f"{line_number}: {line}" for line_number, line in enumerate(lines, passage.first))

    @cached_property
    def _index(self) -> tuple[list[Passage], BM25Index]:
        passages, texts = [], []
        for path in self.texts:
            lines = self.get_lines(path)
            for start in range(0, len(lines), PASSAGE_LINES):
                passages.append(Passage(path, start + 1, min(len(lines), start + PASSAGE_LINES)))
                texts.append("\n".join([path.removeprefix(ROOT), *lines[start : start + PASSAGE_LINES]]))
        require(texts, f"task.root: {self.directory} contains no text.")
        return passages, BM25Index(texts)

    def retrieve_passages(self, query: str, count: int) -> list[Passage]:
        """Return the `count` passages that BM25 ranks highest for `query`."""
        passages, index = self._index
        return [passages[passage_index] for passage_index in index.search(query, count)]


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in EXCLUDED_NAMES


def _load_ignore_rules(directory: Path) -> Any:
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for file in (directory / ".git/info/exclude", directory / ".gitignore"):
        for line in _read_text(file).splitlines() if file.is_file() else ():
            with suppress(ValueError, re.error):  # git also skips an invalid pattern
                patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns) if patterns else None


def _to_virtual_path(relative: Path) -> str:
    return f"{ROOT}/{os.fsencode(relative.as_posix()).decode(errors='replace')}"


def _read_text(file: Path) -> str:
    return file.read_text("utf-8-sig", errors="replace")
