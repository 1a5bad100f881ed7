"""Writes in-memory rows to a file named by its hash, so that they are read and fingerprinted as any other file is."""

import base64
import datetime
import decimal
import hashlib
import io
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tenfold.tasks.datasets.table import MAX_BYTES
from tenfold.utils.errors import TenfoldError, require

Rows = Iterable[Any] | str | os.PathLike


def write_rows(rows: Rows, parameter: str, directory: Path) -> Path:
    """Return the path of a file with `rows`, or `rows` itself if it is a path. `parameter` is for error messages."""
    if isinstance(rows, str | os.PathLike):
        return Path(rows)
    if isinstance(rows, Mapping):
        raise TenfoldError(
            f"{parameter} is a mapping with the keys {list(rows)}. Give a list of rows; of a DatasetDict, give one "
            "split as dataset= and another as eval_dataset=."
        )
    require(isinstance(rows, Iterable), f"{parameter} must be rows, a Dataset or a path, not {type(rows).__name__}.")
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".") as scratch:
        with (Path(scratch) / "rows").open("w+b") as file:
            suffix = _write_table(rows, parameter, file)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        return Path(file.name).replace(directory / f"rows-{digest}{suffix}")


def _write_table(rows: Any, parameter: str, file: BinaryIO) -> str:
    """Return the suffix of the format written."""
    if _is_instance(rows, "datasets", "Dataset") and rows.format["type"] != "custom":
        require(len(rows), f"{parameter} has no rows.")
        rows.to_parquet(file)
        return ".parquet"
    if _is_instance(rows, "pandas", "DataFrame"):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    for index, row in enumerate(rows):
        row = {"prompt": row} if isinstance(row, str) else row
        require(isinstance(row, Mapping), f"{parameter}[{index}] is a {type(row).__name__}. A row must be a dict.")
        try:
            file.write(json.dumps(dict(row), default=_convert_cell).encode() + b"\n")
        except (TypeError, ValueError, RecursionError) as error:
            raise TenfoldError(f"{parameter}[{index}] cannot be stored: {error}") from error
        require(file.tell() <= MAX_BYTES, f"{parameter} is over the limit of {MAX_BYTES // 2**30} GiB.")
    require(file.tell(), f"{parameter} has no rows.")
    return ".jsonl"


def _convert_cell(value: Any) -> Any:
    """Convert a value that JSON has no type for."""
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | os.PathLike):
        return str(value)
    if _is_instance(value, "PIL.Image", "Image"):
        buffer = io.BytesIO()
        value.convert("RGBA" if value.has_transparency_data else "RGB").save(buffer, "PNG")
        return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    raise TypeError(f"a cell is a {type(value).__name__}. Convert it to text, a number, a list or a dict.")


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """`isinstance` without importing the library: if it is not imported, `value` cannot be of its class."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))
