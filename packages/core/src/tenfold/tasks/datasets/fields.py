"""Typed access to the cells of a row, with errors that name the row and the column."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tenfold.tasks.datasets.cells import LONE_SURROGATE, get_cell_text, reject_spreadsheet_error
from tenfold.tasks.datasets.records import Record, find_column, iterate_locations, parse_rows
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.literals import parse_literal


@dataclass
class Fields:
    """One row. Each getter reads the first of `names` that the row has, ignoring case and spacing."""

    record: Record
    location: str  # for error messages

    @classmethod
    def from_records(cls, records: Sequence[Record], key: str, source: object) -> Iterator[Fields]:
        """Wrap each record with its location. `key` is the config key that named the `source`."""
        return map(cls, records, iterate_locations(records, key, source), strict=True)

    @classmethod
    def parse_all[Parsed](
        cls, records: Sequence[Record], key: str, source: object, parse: Callable[[Fields], Parsed]
    ) -> list[Parsed]:
        """Parse each row, with the error handling of `parse_rows`."""
        rows = list(cls.from_records(records, key, source))
        return parse_rows(records, lambda index, _: parse(rows[index]))

    def get_cell(self, *names: str) -> Any:
        """Return the raw cell, or None if the row has none of `names`."""
        column = find_column(self.record, names)
        return None if column is None else self.record[column]

    def _create_error(self, names: Sequence[str], expected: str) -> TenfoldError:
        if column := find_column(self.record, names):
            return TenfoldError(
                f"{self.location} needs {expected} as its '{column}', not {str(self.record[column])[:40]!r}."
            )
        return TenfoldError(f"{self.location} has no column '{names[0]}'. Its columns are {list(self.record)}.")

    def get_text(self, *names: str, default: str | None = None) -> str:
        """Return the stripped text. An empty cell gives `default`, or raises if that is None."""
        cell = self.get_cell(*names)
        reject_spreadsheet_error(cell, self.location, f"'{names[0]}'")
        text = get_cell_text(cell) or (None if isinstance(cell, list | dict) and cell else default)
        if text is None:
            raise self._create_error(names, "text")
        require(not LONE_SURROGATE.search(text), f"{self.location} has half of a \\u surrogate pair in '{names[0]}'.")
        return text.replace("\r\n", "\n").strip()

    def get_number(self, *names: str) -> float:
        """Return the cell as a finite float."""
        try:
            if math.isfinite(value := float(str(self.get_cell(*names)))):
                return value
        except ValueError:
            pass
        raise self._create_error(names, "a number such as 0.5")

    def get_collection(self, collection_type: type, *names: str, required: bool = True) -> Any:
        """Return the cell as a `collection_type`, which is list or dict. A text cell is parsed as a literal."""
        cell = self.get_cell(*names)
        if not required and (cell is None or cell == ""):
            return collection_type()
        if isinstance(value := parse_literal(cell), collection_type):
            return value
        raise self._create_error(names, "a list" if collection_type is list else "an object")

    def get_nested(self, name: str) -> Fields:
        """Return the fields of the object in the column `name`."""
        return Fields(self.get_collection(dict, name), f"{self.location}, in '{name}',")
