"""The contact sheet of a `generate` request: all its pictures in one labelled grid of a bounded size."""

import functools
import io
import itertools
import math
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from lorapod.data.media import video

MAX_SIDE = 8192  # of the sheet, in pixels like the other sizes here
_TILE_BOX = (768, 384)  # the most that a picture, or a clip's strip of frames, takes
_MIN_CELL_WIDTH = 128  # so that a label fits
_MAX_COLUMNS = 8
_GAP = 8
_LINE_HEIGHT = 18
_FONT_SIZE = 14
_CHARACTER_WIDTH = 7.5  # a little above the font's average
_PROMPT_LINES = 3
_PUNCTUATION_IN_FONT = "©«»°±·‘’“”‹›"  # noqa: RUF001 (Pillow's own font has these and ASCII)
# Common characters that are no ASCII letter with an accent.
_LOOKALIKES = str.maketrans("øØłŁđĐı‐–—−×„‚、。¡¿", "oOlLdDi----x\"',.!?") | str.maketrans(  # noqa: RUF001
    {"ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "€": "EUR"}
)
_AXES = ("prompt", "strength", "step", "seed")


@dataclass(frozen=True, kw_only=True)
class Cell:
    """A picture and its labels. A label that does not apply is None."""

    tile: Image.Image
    prompt: str  # with its number in front, which tells prompts apart if the font lacks their script
    strength: float | None
    step: int | None
    seed: int

    def label(self, axes: Sequence[str]) -> str:
        values = {axis: getattr(self, axis) for axis in axes}
        prompt = values.pop("prompt", None)
        parts = [f"{axis} {value:.10g}" for axis, value in values.items() if value is not None]
        return "  |  ".join(filter(None, [", ".join(parts), prompt]))


def read_tile(path: Path, frames: int) -> Image.Image:
    """Return a small copy of a picture, or a strip of a clip's first, middle and last frame."""
    if frames == 1:
        with Image.open(path) as picture:
            tile = picture.convert("RGB")
    else:
        shown = list(video.read_frames(path, [0, frames // 2, frames - 1]))
        width, height = shown[0].size
        tile = Image.new("RGB", (width * len(shown), height))
        for number, frame in enumerate(shown):
            tile.paste(frame, (number * width, 0))
    tile.thumbnail(_TILE_BOX)
    return tile


def contact_sheet(cells: Sequence[Cell]) -> bytes:
    """Lay out cells that are ordered by prompt, strength, step and seed, and return a JPEG.

    The columns compare the last of those that differs within a prompt, and else the prompts. Each row has the others
    as its heading.
    """
    column_axes = _column_axes(cells)
    row_axes = [axis for axis in _AXES if axis not in column_axes]
    rows = []
    for heading, group in itertools.groupby(cells, key=lambda cell: cell.label(row_axes)):
        row = list(group)
        rows += [(heading, row[start : start + _MAX_COLUMNS]) for start in range(0, len(row), _MAX_COLUMNS)]
    caption_lines = _PROMPT_LINES if "prompt" in column_axes else 1
    text_height = (1 + caption_lines) * _LINE_HEIGHT + _GAP
    tallest = max(cell.tile.height for cell in cells)
    tile_height = max(1, min(tallest, (MAX_SIDE - _GAP) // len(rows) - text_height))
    widest = max(cell.tile.width for cell in cells)
    cell_width = max(_MIN_CELL_WIDTH, math.ceil(widest * tile_height / tallest))
    columns = max(len(row) for _, row in rows)
    width = max(columns * (cell_width + _GAP), 3 * _MIN_CELL_WIDTH) + _GAP
    row_height = tile_height + text_height

    sheet = Image.new("RGB", (width, len(rows) * row_height + _GAP), "white")
    for number, (heading, row) in enumerate(rows):
        top = _GAP + number * row_height
        _write(sheet, heading, (_GAP, top), width - 2 * _GAP, lines=1)
        for column, cell in enumerate(row):
            left = _GAP + column * (cell_width + _GAP)
            tile = cell.tile.copy()
            tile.thumbnail((cell_width, tile_height))
            sheet.paste(tile, (left, top + _LINE_HEIGHT))
            _write(sheet, cell.label(column_axes), (left, top + _LINE_HEIGHT + tile_height), cell_width, caption_lines)
    file = io.BytesIO()
    sheet.save(file, "jpeg", quality=90)
    return file.getvalue()


def _column_axes(cells: Sequence[Cell]) -> list[str]:
    for axis in reversed(_AXES[1:]):
        pairs = itertools.pairwise(cells)
        if any(a.prompt == b.prompt and getattr(a, axis) != getattr(b, axis) for a, b in pairs):
            return [axis]
    has_own_seeds = len({cell.seed for cell in cells}) > 1
    return ["prompt", "seed"] if has_own_seeds else ["prompt"]


def _write(sheet: Image.Image, text: str, corner: tuple[int, int], width: int, lines: int) -> None:
    """Write a text into a box of its own, so that no script and no length can run into a neighbour."""
    per_line = int(width / _CHARACTER_WIDTH)
    shown = _for_font(" ".join(text[: 2 * per_line * lines].split()))
    wrapped = textwrap.wrap(shown, per_line) if lines > 1 else [shown[:per_line], shown[per_line:]]
    box = Image.new("RGB", (width, lines * _LINE_HEIGHT), "white")
    pen = ImageDraw.Draw(box)
    for number, line in enumerate(wrapped[:lines]):
        is_cut = number == lines - 1 and any(wrapped[lines:])
        pen.text((0, number * _LINE_HEIGHT), line[: per_line - 3] + "..." if is_cut else line, "black", _font())
    sheet.paste(box, corner)


def _for_font(text: str) -> str:
    """Drop accents, and put one "[?]" for each passage that the font lacks, so that the rest still has room."""
    letters = [each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each)]
    missing = f"[^ -~{_PUNCTUATION_IN_FONT}]"
    return re.sub(f"{missing}( ?{missing})*", "[?]", "".join(letters).translate(_LOOKALIKES))


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(_FONT_SIZE)
