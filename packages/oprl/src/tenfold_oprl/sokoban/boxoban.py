"""Reads level files in the standard notation, such as DeepMind's Boxoban. Any non-map line separates two levels."""

from itertools import groupby
from pathlib import Path

from tenfold.tasks.datasets.table import read_text
from tenfold.utils.errors import require
from tenfold_oprl.sokoban.rules import Cell, Level

MAX_SIZE = 64


def read_levels(path: Path, key: str) -> list[Level]:
    """Read the levels of a file, or of all .txt files in a directory. `key` is the config key, for errors."""
    levels = []
    for file in sorted(path.rglob("*.txt")) if path.is_dir() else [path]:
        lines = enumerate(map(str.rstrip, read_text(file, key).split("\n")), 1)
        for is_map, numbered_lines in groupby(lines, lambda numbered_line: _is_map_row(numbered_line[1])):
            if is_map:
                line_numbers, rows = zip(*numbered_lines, strict=True)
                levels.append(_parse_level(rows, f"{key}: the level at line {line_numbers[0]} of {file}"))
    require(levels, f"{key}: {path} contains no level. A level's rows consist of # @ $ . * + and spaces.")
    return levels


def _is_map_row(line: str) -> bool:
    return line.lstrip(" -_").startswith("#") and line.endswith("#")


def _parse_level(rows: tuple[str, ...], location: str) -> Level:
    size = max(len(rows), *map(len, rows))
    require(size <= MAX_SIZE, f"{location} exceeds the limit of {MAX_SIZE} cells per side.")
    unknown_symbols = set("".join(rows)) - set("#@$.*+ -_")
    require(not unknown_symbols, f"{location} has the unknown symbols {sorted(unknown_symbols)}.")

    def find_cells(symbols: str) -> frozenset[Cell]:
        return frozenset((r, c) for r, row in enumerate(rows) for c, symbol in enumerate(row) if symbol in symbols)

    players, boxes, targets = find_cells("@+"), find_cells("$*"), find_cells(".*+")
    require(len(players) == 1, f"{location} has {len(players)} players.")
    require(
        len(boxes) == len(targets) and boxes != targets, f"{location} needs a target for each box, and a box to move."
    )
    return Level(size, find_cells("@$.*+ -_"), targets, boxes, *players)
