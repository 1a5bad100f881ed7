"""Reads data files into tables, without converting a cell's type or silently dropping a row.

Parquet and Arrow go through `datasets`. Text formats do not: its CSV and JSON readers turn `007`, `3.10`
and dates into other values, and pad short rows without an error.
"""

import csv
import glob
import io
import json
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from compression import lzma, zlib, zstd
from itertools import islice
from pathlib import Path
from typing import Any

from tenfold.tasks.datasets.records import ArrowRecord, SemicolonRecord, Table, TextRecord, normalize_column_name
from tenfold.tasks.datasets.records import Record as Record
from tenfold.tasks.datasets.spreadsheet import read_sheets
from tenfold.utils.data_files import (
    DELIMITED,
    JSON,
    OPENERS,
    get_format,
    group_by_split,
    is_saved_dataset,
    list_data_files,
)
from tenfold.utils.errors import TenfoldError, require

RowOrError = Record | ValueError  # a row, or the reason why it is unreadable
NumberedCells = tuple[int, list[str]]

MAX_BYTES = 4 * 2**30
MAX_NESTING = 64
SEPARATORS = ",\t;|"
HEADER_SEARCH_ROWS = 20  # the header must be among this many leading rows
MAX_HEADER_CHARACTERS = 2**16
MAX_CONSECUTIVE_ERRORS = 100  # a file with so many invalid lines in a row is not JSON Lines
WHITESPACE = re.compile(r"[\s\ufeff]*")


class VerbatimFloat(float):
    """A JSON number whose `str` is its source text, such as `3.10`."""

    text: str

    def __new__(cls, text: str) -> VerbatimFloat:
        instance = super().__new__(cls, text)
        instance.text = text
        return instance

    def __str__(self) -> str:
        return self.text

    def __getnewargs__(self) -> tuple[str]:  # type: ignore[override]
        return (self.text,)


def _require_readable(path: Path, key: str) -> None:
    require(path.is_file(), f"{key}: there is no file {path}.")
    size = path.stat().st_size
    if opener := OPENERS.get(path.suffix.lower()):
        try:
            with opener(path) as file:
                size = file.seek(MAX_BYTES + 1)  # decompresses without storing, and stops at the end of the data
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise TenfoldError(f"{key}: cannot decompress {path}: {error}.") from error
    require(size <= MAX_BYTES, f"{key}: {path} is over the limit of {MAX_BYTES // 2**30} GiB.")


def read_text(path: Path, key: str) -> str:
    """Read a UTF-8 file, which may be compressed. `key` is the config key that named the path."""
    _require_readable(path, key)
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise TenfoldError(f"{key}: {path} is not UTF-8 (at byte {error.start}). Save it as UTF-8.") from error


def read_mapping(path: Path, key: str) -> Record:
    """Read a file of JSON objects as one mapping, such as from ids to entries."""
    return {name: value for record in read_table(path, key, []) for name, value in record.items()}


def read_table(path: Path, key: str, expected_columns: Collection[str]) -> list[Record]:
    """Read a file, a directory or a glob pattern, and raise for the first unreadable row.

    `key` is the config key that named the path. A CSV's header is the row with an expected column name.
    """
    table = read_files(find_table_files(path, key), key, expected_columns)
    if table.errors:
        raise TenfoldError(table.errors[0])
    return table


def find_table_files(path: Path, key: str) -> list[Path]:
    """Return the data files of a file, a directory or a glob pattern. They must belong to one split."""
    splits = sorted(filter(None, group_by_split(path)))
    require(
        len(splits) < 2,
        f"{key}: {path} mixes files of the splits {', '.join(splits)}. Give a glob pattern that matches one of them.",
    )
    files = list_data_files(path)
    require(
        files,
        f"{key}: the directory {path} has no data files." if path.is_dir() else f"{key}: there is no file {path}.",
    )
    return files


def read_files(files: Sequence[Path], key: str, expected_columns: Collection[str]) -> Table:
    """Concatenate the files. An unreadable row goes to `Table.errors`, and an unreadable file raises."""
    table = Table()
    for path in files:
        try:
            rows = _read_rows(path, key, expected_columns)
        except (ValueError, OSError) as error:
            raise TenfoldError(f"{key}: cannot read {path}: {error}.") from error
        for row_number, row in enumerate(rows, 1):
            if isinstance(row, ValueError):
                table.errors.append(f"{key}: cannot read {path}: {row}.")
            else:
                table.add_row(row, row_number, str(path))
    if not table:
        raise TenfoldError(table.errors[0] if table.errors else f"{key}: {files[0]} has no rows.")
    return table


def _read_rows(path: Path, key: str, expected_columns: Collection[str]) -> Sequence[RowOrError]:
    if is_saved_dataset(path):
        size = sum(file.stat().st_size for file in path.glob("data-*.arrow"))
        require(size <= MAX_BYTES, f"{key}: {path} is over the limit of {MAX_BYTES // 2**30} GiB.")
        return _read_arrow(path)
    if get_format(path) in JSON:
        return _read_json(read_text(path, key))
    if get_format(path) in DELIMITED:
        return _read_csv(read_text(path, key), expected_columns)
    _require_readable(path, key)
    if path.suffix.lower() == ".parquet":
        return _read_arrow(path)
    if path.suffix.lower() == ".xlsx":
        return _read_workbook(path, expected_columns)
    raise ValueError("its name must end in .jsonl, .json, .csv or .tsv (each also compressed), .parquet or .xlsx")


def _read_arrow(path: Path) -> list[ArrowRecord]:
    import datasets

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as cache:  # a persistent cache could be stale after the file changes
        try:
            if path.is_dir():
                dataset = datasets.load_from_disk(str(path))
            else:
                dataset = datasets.Dataset.from_parquet(glob.escape(str(path)), cache_dir=cache, keep_in_memory=True)
        except datasets.exceptions.DatasetsError as error:
            raise ValueError(error.__cause__ or error) from error
        return list(map(ArrowRecord, dataset.to_list()))


def _read_json(text: str) -> list[RowOrError]:
    """Parse JSON Lines or one JSON list. A row may span lines; only JSON Lines continues after a syntax error."""
    decoder = json.JSONDecoder(parse_float=VerbatimFloat, object_pairs_hook=_build_unique_object)
    nesting_error = ValueError(f"it is nested more than {MAX_NESTING} levels deep")
    values: list[Any] = []
    position, line_number, counted_position = 0, 1, 0
    while (position := WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = decoder.raw_decode(text, position)
            values += value if isinstance(value, list) else [value]
        except (ValueError, RecursionError) as error:
            reason = nesting_error if isinstance(error, RecursionError) else error
            line_end = text.find("\n", position) + 1 or len(text)
            is_json_lines = text[position] != "[" and re.match(r"[\r\n]*(?:\{|$)", text[line_end : line_end + 64])
            if not is_json_lines:
                raise ValueError(reason) from error
            line_number, counted_position = line_number + text.count("\n", counted_position, position), position
            values.append(ValueError(f"line {line_number} is not valid JSON ({getattr(reason, 'msg', reason)})"))
            position = line_end
            recent_error_count = sum(isinstance(value, ValueError) for value in values[-MAX_CONSECUTIVE_ERRORS:])
            if recent_error_count == MAX_CONSECUTIVE_ERRORS:
                raise values[-MAX_CONSECUTIVE_ERRORS] from error
    for index, value in enumerate(values):
        if not isinstance(value, dict | ValueError):
            values[index] = ValueError(f"row {index + 1} is not an object with named fields")
        elif _is_deeper_than(value, MAX_NESTING):
            values[index] = ValueError(f"row {index + 1}: {nesting_error}")
    return values


def _build_unique_object(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError(f"an object has the field '{_find_most_common(name for name, _ in pairs)}' twice")
    return record


def _find_most_common(names: Iterable[str]) -> str:
    return Counter(names).most_common(1)[0][0]


def _is_deeper_than(value: Any, max_depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return max_depth == 0 or any(_is_deeper_than(child, max_depth - 1) for child in children)


def _iterate_csv_rows(text: str, separator: str, quoting: Any = csv.QUOTE_MINIMAL) -> Iterator[NumberedCells]:
    """Yield each non-blank row, with the number of its last line."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True)
    try:
        yield from ((reader.line_num, row) for row in reader if any(cell.strip() for cell in row))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} has a stray quotation mark ({error})") from error


def _count_expected(cells: list[str], expected_columns: Collection[str]) -> int:
    return len(
        set(map(normalize_column_name, expected_columns))
        & {normalize_column_name(cell[:MAX_HEADER_CHARACTERS]) for cell in cells}
    )


def _find_header(text: str, expected_columns: Collection[str]) -> tuple[str, int]:
    """Return the separator and the index of the header, which is the first line with the most expected columns."""
    lines = ((line_index, line) for line_index, line in enumerate(io.StringIO(text)) if line.strip(SEPARATORS + " \n"))
    ranks = {}
    for line_index, line in islice(lines, HEADER_SEARCH_ROWS):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:MAX_HEADER_CHARACTERS]], delimiter=separator, skipinitialspace=True))
            ranks[separator, line_index] = (_count_expected(cells, expected_columns), -line_index, len(cells))
    return max(ranks, key=ranks.__getitem__, default=(",", 0))


def _read_csv(text: str, expected_columns: Collection[str]) -> list[RowOrError]:
    csv.field_size_limit(2**31 - 1)
    separator, header_index = _find_header(text, expected_columns)
    text = "\n" * header_index + text.split("\n", header_index)[-1]  # preserves the line numbers
    try:
        rows = list(_iterate_csv_rows(text, separator))
    except ValueError:
        if separator != "\t":
            raise
        rows = list(_iterate_csv_rows(text, separator, csv.QUOTE_NONE))  # TSV is often written without any quoting
    hint = f"A cell that holds {separator!r} needs quotation marks"
    return _build_records(rows, SemicolonRecord if separator == ";" else TextRecord, hint)


def _read_workbook(path: Path, expected_columns: Collection[str]) -> list[RowOrError]:
    """Read the sheet whose header has the most expected column names."""
    candidates = {}
    for title, rows in read_sheets(path, MAX_BYTES).items():
        if counts := [_count_expected(cells, expected_columns) for _, cells in rows[:HEADER_SEARCH_ROWS]]:
            candidates[title] = max(counts), rows[counts.index(max(counts)) :]
    best_count = max((count for count, _ in candidates.values()), default=0)
    titles = [title for title, (count, _) in candidates.items() if count == best_count]
    if len(titles) > 1:
        raise ValueError(f"each of the sheets {titles} could be the table. Save one sheet per file")
    return _build_records(candidates[titles[0]][1], TextRecord, None) if titles else []


def _build_records(rows: list[NumberedCells], record_type: type[Record], length_hint: str | None) -> list[RowOrError]:
    """`rows` starts with the header. With a `length_hint`, a row of another length than the header is unreadable."""
    if not rows:
        return []
    header = [name.strip() for name in rows[0][1]]
    while not header[-1]:
        header.pop()
    column_names = [name for name in header if name]
    if len(set(column_names)) < len(column_names):
        raise ValueError(f"its header has the column '{_find_most_common(column_names)}' twice")
    records: list[RowOrError] = []
    for line_number, cells in rows[1:]:
        if length_hint and (len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :])):
            lengths = (
                f"line {line_number} has {len(cells)} cells, but the header has {len(header)} ({', '.join(header)})"
            )
            records.append(ValueError(f"{lengths}. {length_hint}"))
        else:
            records.append(record_type((name, cell) for name, cell in zip(header, cells, strict=False) if name))
    return records
