"""The tables that a dataset's .toml names: kohya's metadata_file, and musubi-tuner's jsonl files.

Unlike a table of captions, such a table also decides which files are trained.
"""

import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorapod.core.limits import DatasetBudget, DatasetLimits
from lorapod.core.unicode import replace_invalid
from lorapod.core.validation import format_value
from lorapod.data.captions.caption_columns import CAPTION_COLUMNS, first_of
from lorapod.data.captions.caption_files import tidy_caption
from lorapod.data.captions.text import decode_text
from lorapod.data.layout.subset import TableRow
from lorapod.data.layout.toml_paths import TomlPaths, name_in
from lorapod.data.listing import Listing, in_training_order
from lorapod.data.media import images
from lorapod.data.walk import composed

_TABLE_BYTES = 2**25  # a table is read whole
_CONTROL_KEY = re.compile(r"control_path(?:_(\d{1,4}))?")
# kohya's keys may lack their suffix.
_SUFFIXES = ("", *sorted(images.SUFFIXES), *sorted(map(str.upper, images.SUFFIXES)))


def read_text(path: Path, most_bytes: int) -> str:
    """Return a file's text. Raises ValueError, whose text finishes "<file> ..."."""
    try:
        if path.stat().st_size > most_bytes:
            raise ValueError(f"is over the limit of {most_bytes // 2**20} MB: shorten it")
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror}): check its permissions") from None
    try:
        return decode_text(data)[0]
    except ValueError:
        raise ValueError("is not text: save it as plain text in UTF-8") from None


def read_table(
    table: Path, image_folder: Path | None, paths: TomlPaths, limits: DatasetLimits
) -> tuple[Path, Listing, dict[str, TableRow]]:
    """Return the files that a table lists, with their root and their rows.

    Raises ValueError, whose text finishes "<table> ...".
    """
    near = [image_folder, table.parent] if image_folder else [table.parent]
    find = functools.partial(paths.find, exists=os.path.isfile, near=near)
    budget = DatasetBudget(limits)
    listing = Listing()
    found: dict[Path, tuple[str, list[Path]]] = {}
    for file, row in _rows(read_text(table, _TABLE_BYTES)):
        budget.spend(files=1)
        path = next(filter(None, (find(file + suffix) for suffix in _SUFFIXES)), None)
        control_texts = _controls_of(row)
        controls = [control for control in map(find, control_texts) if control]
        caption = _caption_of(row)
        shown = replace_invalid(file)
        if path is None:
            listing.skipped[shown] = f"{table.name} names this file, but the dataset has no such image"
        elif len(controls) < len(control_texts):
            missing = next(text for text in control_texts if not find(text))
            listing.bad[shown] = f"has a control image, {format_value(missing)}, that is not found: correct its path"
        elif len(caption.encode()) > limits.caption_bytes:
            listing.bad[shown] = f"has a caption over the limit of {limits.caption_bytes / 1024:,.0f} KB: shorten it"
        elif found.setdefault(path, (caption, controls)) != (caption, controls):
            raise ValueError(f"has two different rows for {path.name}: remove one, or give it a copy of the file")
        else:
            budget.spend(size=path.stat().st_size)

    root = paths.root_for([path.parent for path in found])
    listing.media = in_training_order({name_in(root, path): str(path) for path in found})
    rows = {
        name_in(root, path): TableRow(
            caption=caption, controls={name_in(root, control): control for control in controls}
        )
        for path, (caption, controls) in found.items()
    }
    return root, listing, rows


def _rows(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each file with its row, from kohya's one object or from an object on each line."""
    whole = _parsed(text)
    if isinstance(whole, dict) and all(isinstance(row, dict) for row in whole.values()):
        yield from whole.items()
        return
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        row = _parsed(line)
        file = (row.get("image_path") or row.get("video_path")) if isinstance(row, dict) else None
        if not isinstance(file, str):
            raise ValueError(f'needs a JSON object with "image_path" or "video_path" on each line: fix line {number}')
        yield file, row


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _caption_of(row: dict[str, Any]) -> str:
    parts: list[object] = []
    for value in (first_of(row, CAPTION_COLUMNS), row.get("tags")):
        parts += value if isinstance(value, list) else [value]
    return tidy_caption(composed(replace_invalid(", ".join(str(part).strip() for part in parts if part))))


def _controls_of(row: dict[str, Any]) -> list[str]:
    numbered = [(int(match[1] or -1), str(row[match[0]])) for match in map(_CONTROL_KEY.fullmatch, row) if match]
    return [text for _, text in sorted(numbered)]
