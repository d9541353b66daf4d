"""The demo's sheet: what was taught, and the same prompts and seeds before and after."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

_CELL, _GAP, _LINE = 128, 8, 30
_TITLE = "A toy: a 64 px model that knows coloured shapes is taught a toadstool"


def before_and_after(taught: Sequence[Path], folder: Path, samples: Sequence[Mapping[str, Any]]) -> Image.Image:
    """`samples` are those of the result in `folder`."""
    last = samples[-1]["step"]
    before, after = ([sample for sample in samples if sample["step"] == step] for step in (0, last))
    width = len(before) * (_CELL + _GAP) + _GAP
    small = (width - _GAP) // len(taught) - _GAP
    rows = [
        (f"The {len(taught)} training pictures", taught, small),
        ("Before", [folder / sample["file"] for sample in before], _CELL),
        (f"After {last} steps", [folder / sample["file"] for sample in after], _CELL),
    ]
    sheet = Image.new("RGB", (width, sum(_LINE + side + _GAP for *_, side in rows) + 2 * _LINE + _GAP), "white")
    pen, top = ImageDraw.Draw(sheet), _LINE + _GAP
    pen.text((_GAP, _GAP), _TITLE, "black", ImageFont.load_default(19))
    for label, paths, side in rows:
        pen.text((_GAP, top + _GAP), label, "black", ImageFont.load_default(15))
        for column, path in enumerate(paths):
            with Image.open(path) as picture:
                sheet.paste(picture.resize((side, side)), (_GAP + column * (side + _GAP), top + _LINE))
        top += _LINE + side + _GAP
    for column, sample in enumerate(after):
        centre = _GAP + column * (_CELL + _GAP) + _CELL // 2
        pen.text((centre, top), sample["prompt"], "black", ImageFont.load_default(11), anchor="ma")
    return sheet
