"""The rows of a table, with their locations and the errors of the rows that could not be read."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from tenfold.utils.errors import TenfoldError, require

Record = dict[str, Any]


class ArrowRecord(Record):
    """A row of a Parquet or Arrow file. Its objects have every field of the column's schema, with None if unset."""


class TextRecord(Record):
    """A row of a CSV file or a spreadsheet. Every cell is a string, so lists and numbers are serialized."""


class SemicolonRecord(TextRecord):
    """A row of a semicolon-separated file, which spreadsheets write in locales with a decimal comma."""


class Table(list[Record]):
    """The readable rows. The reader of a table decides whether `errors` are fatal."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        super().__init__(records)
        self.row_numbers = list(range(1, len(self) + 1))  # within each row's file; unreadable rows count too
        self.sources: list[str | None] = [None] * len(self)  # each row's file
        self.errors: list[str] = []

    def add_row(self, record: Record, row_number: int, source: str) -> None:
        self.append(record)
        self.row_numbers.append(row_number)
        self.sources.append(source)


def get_sources(records: Sequence[Record], default: object) -> list[str]:
    """Return the file of each record, or `default` for a record that is not from a file."""
    sources = records.sources if isinstance(records, Table) else [None] * len(records)
    return [source or str(default) for source in sources]


def iterate_locations(records: Sequence[Record], key: str, source: object) -> Iterator[str]:
    """Yield the location of each record for error messages. `key` is the config key that named the `source`."""
    row_numbers = records.row_numbers if isinstance(records, Table) else range(1, len(records) + 1)
    return (f"{key}: row {row} of {file}" for row, file in zip(row_numbers, get_sources(records, source), strict=True))


def parse_rows[Parsed](records: Sequence[Record], parse: Callable[[int, Record], Parsed]) -> list[Parsed]:
    """Call `parse(index, record)` for each row. A `Table` collects the rows' errors; any other sequence raises."""
    parsed = []
    for index, record in enumerate(records):
        try:
            parsed.append(parse(index, record))
        except TenfoldError as error:
            if not isinstance(records, Table):
                raise
            records.errors.append(str(error))
    return parsed


@lru_cache(maxsize=1024)
def normalize_column_name(column: str) -> str:
    """Convert to lower case, with one underscore for each run of spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", column.strip()).casefold()


def find_column(columns: Collection[str], names: Collection[str]) -> str | None:
    """Return the column that matches the earliest of `names`, ignoring case and spacing."""
    for name in names:
        if name in columns:
            return name
        matches = [column for column in columns if normalize_column_name(column) == normalize_column_name(name)]
        require(len(matches) < 2, f"The columns {matches} could each be '{name}'. Rename all but one.")
        if matches:
            return matches[0]
    return None


def list_columns(records: Iterable[Record]) -> list[str]:
    """Return the columns of all `records`, in order of first appearance."""
    return list(dict.fromkeys(column for record in records for column in record))
