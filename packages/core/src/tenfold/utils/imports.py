"""Finds the local files that a Python file imports, without running it."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path


def find_imported_files(file: Path, source: str | bytes, search_directories: Sequence[Path]) -> Iterator[Path]:
    """Yield the modules that `source` imports, with their packages' `__init__.py`. Invalid source yields none."""
    with suppress(SyntaxError, ValueError, IndexError):
        for node in ast.walk(ast.parse(source)):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                parts = [*(module.split(".") if module else []), *alias.name.split(".")]
                for directory in [file.parents[level - 1]] if level else search_directories:
                    for stem in (directory.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)):
                        yield from filter(Path.is_file, [stem.with_suffix(".py"), stem / "__init__.py"])
