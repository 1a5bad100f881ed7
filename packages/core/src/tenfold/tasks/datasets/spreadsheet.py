"""Reads the cells of an .xlsx workbook as text."""

import datetime
import zipfile
from pathlib import Path
from typing import Any


def read_sheets(path: Path, max_bytes: int) -> dict[str, list[tuple[int, list[str]]]]:
    """Return the non-blank rows of each visible sheet, with their row numbers. A formula gives its stored result."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise ValueError(f"it decompresses to over the limit of {max_bytes // 2**30} GiB")
        workbook = openpyxl.load_workbook(path, data_only=True)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:  # XML errors subclass SyntaxError
        raise ValueError(f"it is not a valid .xlsx workbook ({error})") from error
    sheets = {}
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible":
            rows = enumerate(([_format_cell(cell) for cell in row] for row in sheet.iter_rows()), 1)
            sheets[sheet.title] = [(row_number, cells) for row_number, cells in rows if any(map(str.strip, cells))]
    return sheets


def _format_cell(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() if set(cell.number_format) == {"0"}:  # zero-padded, as in 007
            return f"{value:0{len(cell.number_format)}d}"
        case float():
            return f"{value:.15g}"  # Excel's precision: 0.1 + 0.2 displays as 0.3
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
    return str(value)
