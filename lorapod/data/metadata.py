"""Captions in one table: metadata.jsonl, or metadata.csv as a spreadsheet saves it."""

import collections
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

NAMES = frozenset({"metadata.jsonl", "metadata.csv", "metadata.tsv"})
CAPTION_COLUMNS = ("text", "caption", "prompt", "captions", "description")
_FILE_COLUMNS = ("filename", "file", "image", "imagepath", "filepath", "path", "imagefilename", "video", "name")
_COLUMNS = "a file_name and a text"
_HEADER_ROWS = 20  # a title and blank rows may come first


def read_rows(name: str, text: str) -> Iterator[tuple[str, str]]:
    """Each row's file and caption. Raises ValueError, whose text finishes "metadata.csv ..."."""
    rows = _json_rows(text) if name.lower().endswith(".jsonl") else _csv_rows(text)
    for file, caption in rows:
        if file := file.strip().replace("\\", "/").removeprefix("./"):
            yield file, caption.strip()


def _key(column: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", column).lower())


def _pick(row: Mapping[str, Any], columns: tuple[str, ...]) -> Any:
    return next((row[column] for column in columns if column in row), None)


def _json_rows(text: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = {_key(key): value for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError):
            raise ValueError(f"is not one JSON object a line: mend line {number}") from None
        file, caption = _pick(row, _FILE_COLUMNS), _pick(row, CAPTION_COLUMNS)
        if isinstance(caption, list):  # tags
            caption = ", ".join(map(str, caption))
        if not isinstance(file, str) or isinstance(caption, dict):
            raise ValueError(f"needs {_COLUMNS} in every line: mend line {number}")
        yield file, "" if caption is None else str(caption)


def _csv_rows(text: str) -> Iterator[tuple[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # the caption limit applies later
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for _, header in zip(range(_HEADER_ROWS), rows, strict=False):
            places = {_key(column): index for index, column in reversed(list(enumerate(header)))}
            file, caption = _pick(places, _FILE_COLUMNS), _pick(places, CAPTION_COLUMNS)
            if file is None or caption is None:
                continue
            if text.count('"') % 2 and _ends_inside_quotes(text, delimiter):
                raise ValueError("has a quote that is never closed: mend it, or save the file from a spreadsheet")
            keys = [_key(column) for column in header]
            for cells in rows:
                row = collections.defaultdict(str, enumerate(cells))
                if any(cells[len(header) :]):  # typed by hand, with no quotes around the commas
                    if caption != len(header) - 1:
                        raise ValueError(f"has too many cells in line {rows.line_num}: put the caption in quotes")
                    row[caption] = f"{delimiter} ".join(filter(None, cells[caption:]))
                if [_key(cell) for cell in cells] != keys:
                    yield row[file], row[caption]
            return
    raise ValueError(f"needs a header row with {_COLUMNS} column: add it")


def _ends_inside_quotes(text: str, delimiter: str) -> bool:
    """The csv module would take the rest of the file for one caption."""
    *_, last = csv.reader(io.StringIO(text + "\nend"), delimiter=delimiter, skipinitialspace=True)
    return last != ["end"]
