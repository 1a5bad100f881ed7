"""Renders a level as an image."""

from functools import cache, lru_cache
from typing import Any

from tenfold.types import images
from tenfold_oprl.sokoban.rules import Level

CELL_PIXELS = 16
LEGEND = "You are the green dot, a box is a yellow square, a target is a red frame, and the walls are grey."


@cache
def _render_tile(symbol: str) -> Any:
    from PIL import Image, ImageDraw

    tile = Image.new("RGB", (CELL_PIXELS, CELL_PIXELS), "#101014")
    canvas = ImageDraw.Draw(tile)
    if symbol == "#":
        canvas.rectangle((0, 0, CELL_PIXELS - 1, CELL_PIXELS - 1), "#85858c", "#55555c")
    if symbol in "O*S":
        canvas.rectangle((0, 0, CELL_PIXELS - 1, CELL_PIXELS - 1), outline="#f02828", width=2)
    if symbol in "X*":
        canvas.rectangle((3, 3, CELL_PIXELS - 4, CELL_PIXELS - 4), "#f5c518")
    if symbol in "PS":
        canvas.ellipse((3, 3, CELL_PIXELS - 4, CELL_PIXELS - 4), "#30d050")
    return tile


@lru_cache(maxsize=4096)
def render_frame(level: Level) -> str:
    """Return the level as an encoded image, with `CELL_PIXELS` pixels per cell side."""
    from PIL import Image

    image = Image.new("RGB", (CELL_PIXELS * level.size,) * 2)
    for row, symbols in enumerate(level.to_symbols()):
        for column, symbol in enumerate(symbols):
            image.paste(_render_tile(symbol), (CELL_PIXELS * column, CELL_PIXELS * row))
    return images.encode_image(image)
