"""Converts table cells to text, to structured values and to reference answers."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from tenfold.tasks.datasets.records import Record, SemicolonRecord, TextRecord
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.literals import parse_literal

LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")  # JSON can encode one, but no tokenizer accepts it
SPREADSHEET_ERROR = re.compile(
    r"#(?:N/A|NV|(?:DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ERROR|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN"
    r"|WERT|BEZUG|ZAHL|VALEUR|NOMBRE|VALOR)!|(?:NAME|NOM)\?|#{4,})|#¡[A-Z/0]+!|Err:5\d\d"
)
SCIENTIFIC = re.compile(r"[-+]?\d+(?:\.\d+)?[eE][-+]\d{1,3}")
ROUNDED_INTEGER = re.compile(r"-?\d\.\d{5}E\+1[1-5]")  # Excel's General format for an integer of 12 to 16 digits
COMMA_NUMBER = re.compile(
    r"(?P<prefix>[-+\N{MINUS SIGN}]?[$€£]? ?)"
    r"(?P<number>(?:[1-9]\d{0,2}(?:[. \xa0\u202f]\d{3})+|\d+),\d+|[1-9]\d{0,2}(?:\.\d{3})+)"
    r"(?P<suffix>[eE][-+]\d+|\s?[%€$£]|\s[^\W\d]+)?"
)
AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
POINT_NUMBER = re.compile(r"[-+]?[$€£]?(?:\d+\.\d+|\d{1,3}(?:,\d{3})+(?:\.\d+)?)%?")


def get_cell_text(cell: Any) -> str | None:
    """Return the text of a scalar cell or a message. Blank, NaN, binary and nested cells give None."""
    cell = cell.get("content") if isinstance(cell, dict) and "role" in cell else cell
    is_nan = isinstance(cell, float) and math.isnan(cell)
    if cell is None or is_nan or isinstance(cell, dict | list | bytes):
        return None
    return str(cell) if str(cell).strip() else None


def get_cell_texts(cell: Any, blank: str | None = None) -> list[str]:
    """Return the text of each element of `cell`. An element without text becomes `blank`, or is dropped."""
    texts = [get_cell_text(element) or blank for element in (cell if isinstance(cell, list) else [cell])]
    return [text for text in texts if text is not None]


def reject_spreadsheet_error(cell: Any, location: str, part: str) -> None:
    """Raise if `cell` is an error value such as `#N/A`. `part` names the cell in the message."""
    if isinstance(cell, str) and SPREADSHEET_ERROR.fullmatch(cell.strip()):
        raise TenfoldError(f"{location} has the spreadsheet error {cell.strip()!r} as its {part}. Correct that cell.")


class AnswerParser:
    """Lists the acceptable answers of each cell of one column. The whole column decides ambiguous notations."""

    def __init__(self, rows: Iterable[tuple[Record, Any]]) -> None:
        texts = [(record, cell.strip()) for record, cell in rows if isinstance(cell, str) and cell.strip()]
        self.is_list_column = all(_parse_alternatives(text) for _, text in texts)
        self.decimal_marks: set[str] = set()
        for record, text in texts:
            if isinstance(record, SemicolonRecord) and not _is_ambiguous(text):
                if COMMA_NUMBER.fullmatch(text):
                    self.decimal_marks.add(",")
                elif POINT_NUMBER.fullmatch(text):
                    self.decimal_marks.add(".")

    def parse(self, record: Record, cell: Any, location: str) -> list[str]:
        """Return the acceptable answers in `cell`, which belongs to `record`."""
        reject_spreadsheet_error(cell, location, "answer")
        is_serialized = isinstance(cell, str) and (isinstance(record, TextRecord) or self.is_list_column)
        if is_serialized and (alternatives := _parse_alternatives(cell)):
            return [*alternatives, cell]  # the question may ask for the list itself
        answers = get_cell_texts(cell)
        if answers and isinstance(record, SemicolonRecord):
            answers = self._convert_decimal_comma(answers[0], location)
        if answers and isinstance(record, TextRecord):
            require(
                not ROUNDED_INTEGER.fullmatch(answers[0].strip()),
                f"{location} has the answer {cell!r}, which a spreadsheet has rounded to 6 digits. "
                "Format the column as text, and write out every digit.",
            )
        return list(dict.fromkeys(spelling for answer in answers for spelling in _expand_exponent(answer)))

    def _convert_decimal_comma(self, answer: str, location: str) -> list[str]:
        if not (match := COMMA_NUMBER.fullmatch(answer.strip())):
            return [answer]
        digits = re.sub(r"[^\d,]", "", match["number"]).replace(",", ".")
        converted = f"{match['prefix']}{digits}{match['suffix'] or ''}"
        if not _is_ambiguous(answer.strip()):
            return [converted] if AMBIGUOUS_NUMBER.fullmatch(match["number"]) else [converted, answer]
        if self.decimal_marks == {","}:
            return [converted]
        require(
            self.decimal_marks == {"."} or ("," not in answer and not self.decimal_marks),
            f"{location} has the answer {answer!r}, whose separator could mark decimals or thousands in a file with "
            "semicolons. Write it without a thousands separator and with a decimal point, or save the file as .xlsx.",
        )
        return [answer]


def _is_ambiguous(text: str) -> bool:
    """Return whether the separator can mark either decimals or thousands, as in `1,234`."""
    match = COMMA_NUMBER.fullmatch(text)
    return bool(
        match and AMBIGUOUS_NUMBER.fullmatch(match["number"]) and "e" not in (match["suffix"] or "")[:1].lower()
    )


def _parse_alternatives(text: str) -> list[str]:
    """Return the elements of a serialized list of answers. `[1, 2]` is an interval or a vector, so it has none."""
    elements = parse_literal(text)
    if not isinstance(elements, list) or not all(isinstance(element, str | int | float) for element in elements):
        return []
    has_strings = any(isinstance(element, str) for element in elements)
    is_one_number = (
        text.lstrip().startswith("[") and len(set(elements)) == 1 and len(set(map(str, elements))) == len(elements)
    )
    return get_cell_texts(elements) if has_strings or is_one_number else []


def _expand_exponent(answer: str) -> list[str]:
    """Add the positional form of a number in scientific notation: `1.234E+03` also gives `1234`."""
    return [f"{Decimal(answer).normalize():f}", answer] if SCIENTIFIC.fullmatch(answer.strip()) else [answer]
