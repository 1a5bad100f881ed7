"""Reads an image from a table cell."""

import base64
import io
import os
from pathlib import Path
from typing import Any

from tenfold.types import images
from tenfold.utils.errors import TenfoldError
from tenfold.utils.opened_files import record_input_file

MAX_PIXELS = 2**26


def read_image(source: Any, directory: Path, location: str) -> str:
    """Return the image in base64. `source` is bytes, base64, a data URL, a path, or an object with one of those."""
    from PIL import Image

    try:
        data = _read_bytes(source, directory)
        with Image.open(io.BytesIO(data)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
            if image.format not in ("PNG", "JPEG"):
                return images.encode_image(image.convert("RGBA"))
            image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
            image.load()  # detects truncated data
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise TenfoldError(
            f"{location} has an image that cannot be read: {error}. task.images=null ignores the column."
        ) from error
    return base64.b64encode(data).decode()


def _read_bytes(source: Any, directory: Path) -> bytes:
    if isinstance(source, dict):
        return _read_bytes(next(filter(None, map(source.get, ("bytes", "path", "url", "image"))), None), directory)
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str):
        raise ValueError("it is neither bytes nor a path")
    if source.startswith(("http://", "https://")):
        raise ValueError(f"{source[:80]!r} is a URL; download it and give its path")
    if source.startswith("data:"):
        return base64.b64decode(source.partition(",")[2])
    name = os.path.expanduser(source.strip().removeprefix("file://"))  # noqa: PTH111  (it accepts base64 text too)
    for path in (directory / name, Path(name)):
        if path.is_file():
            record_input_file(path)
            return path.read_bytes()
    if "." in source or len(source) < 64:
        raise ValueError(f"there is no file {source[:200]!r} in {directory} or in the working directory")
    return base64.b64decode(source)
