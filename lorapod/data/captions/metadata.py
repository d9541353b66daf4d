"""Captions in one table: JSON as other trainers write it, or CSV as a spreadsheet saves it."""

import csv
import io
import itertools
import json
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lorapod.core.units import format_count
from lorapod.data.captions import caption_columns as columns
from lorapod.data.captions.caption_columns import (
    CAPTION_COLUMNS,
    FILE_COLUMNS,
    IsFile,
    NoCaptionsError,
    as_text,
    column_key,
)

NO_FILE_NAME = " (no file name)"  # ends the name under which such a row is reported
_HEADER_ROWS = 20  # a title and blank rows may come first
_DELIMITERS = ",;\t|"
# Not "description", which photo libraries and video sites fill with other things.
_SIDECAR_KEYS = ("caption", "text", "prompt", "captions", "tags")
_NEEDS_HEADER = 'needs a header row that names the columns "file_name" and "text": add that row'

Row = tuple[str, str | None]  # a file and its caption, or None if the file is another one's control image


@dataclass
class _Table:
    rows: list[columns.Cells] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # of each row, such as "line 3"
    titles: dict[str, str] = field(default_factory=dict)  # each column's name as it is written, by its key
    overflow: str | None = None  # the place of the first row whose last column had to take in further cells

    def add(self, place: str, entry: dict[str, Any]) -> None:
        keys = list(map(column_key, entry))
        self.titles |= zip(keys, entry, strict=True)
        self.rows.append(dict(zip(keys, entry.values(), strict=True)))
        self.places.append(place)


def read_rows(name: str, text: str, is_file: IsFile = lambda _: False) -> Iterator[Row]:
    """Yield each row's file and caption. Raises ValueError, whose text finishes "metadata.csv ..."."""
    table = _csv_table(text, is_file) if name.lower().endswith("sv") else _json_table(name, text, is_file)
    file_columns = columns.file_columns(table.rows, is_file)
    files = [columns.first_of(row, file_columns) for row in table.rows]
    if files and all(file is None for file in files):
        raise _missing_keys(table, 0)
    if not any(map(as_text, files)) and not any(columns.first_of(row, CAPTION_COLUMNS) for row in table.rows):
        return
    caption_columns = columns.caption_columns(name, table.rows, file_columns, table.titles)
    if table.overflow and list(table.titles)[-1] != next(key for key in caption_columns if key in table.titles):
        raise ValueError(f"has too many cells in {table.overflow}: put the caption in quotes")
    if not any(map(as_text, files)):
        raise ValueError("has captions but no file names: fill in the file name of each row")

    for index, (file, row) in enumerate(zip(files, table.rows, strict=True)):
        caption = columns.first_of(row, caption_columns)
        if isinstance(caption, dict) or not (isinstance(file, str | int) or (file is None and not as_text(caption))):
            raise _missing_keys(table, index)
        if as_text(file):
            yield relative_name(str(file)), as_text(caption)
        elif as_text(caption):
            yield f"{posixpath.basename(name)}, {table.places[index]}{NO_FILE_NAME}", as_text(caption)
        for column, value in row.items():
            if isinstance(value, str) and column not in file_columns and columns.CONTROL_COLUMN.fullmatch(column):
                yield relative_name(value), None


def read_sidecar(text: str) -> str:
    """Return the caption in a picture's own JSON file. Raises ValueError, whose text finishes "a.json ..."."""
    value = _parse_json(text)
    if isinstance(value, dict):
        value = columns.first_of({column_key(key): item for key, item in value.items()}, _SIDECAR_KEYS)
    if not _is_caption(value):
        raise NoCaptionsError('has no "caption": if it holds one, put it under that key, or in a .txt file')
    return as_text(value)


def read_line_lists(files: str, captions: str) -> list[Row]:
    """Pair a list of files with a list of captions, line by line. Raises ValueError if their lengths differ."""
    file_lines, caption_lines = (text.rstrip().split("\n") for text in (files, captions))
    if len(file_lines) != len(caption_lines):
        file_lines, caption_lines = (list(filter(str.strip, lines)) for lines in (file_lines, caption_lines))
    if len(file_lines) != len(caption_lines):
        raise columns.UnclearTableError(
            f"has {format_count(len(caption_lines), 'caption')} for {format_count(len(file_lines), 'file')}: "
            "give each file one line"
        )
    pairs = zip(file_lines, caption_lines, strict=True)
    return [(relative_name(file), caption.strip()) for file, caption in pairs if file.strip()]


def relative_name(file: str) -> str:
    return file.strip().replace("\\", "/").removeprefix("./")


def _missing_keys(table: _Table, index: int) -> ValueError:
    found = ", ".join(table.titles[key] for key in list(table.rows[index])[:10]) or "none"
    return ValueError(f'needs the keys "file_name" and "text", but has {found}: fix {table.places[index]}')


def _is_caption(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(part, str) for part in value))


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # a caption that was typed in may have line breaks
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: fix line {getattr(error, 'lineno', 1)}") from None


def _json_table(name: str, text: str, is_file: IsFile) -> _Table:
    """Read one JSON value, or one on each line. People use either suffix for both."""
    is_named_lines = not name.lower().endswith(".json")
    try:
        value = _parse_json(text)
    except ValueError:
        if is_named_lines or text.lstrip().partition("\n")[0].rstrip().endswith("}"):
            return _json_lines(text)
        raise
    if isinstance(value, dict) and not any(map(is_file, value)):
        file = as_text(columns.first_of({column_key(key): item for key, item in value.items()}, FILE_COLUMNS))
        if posixpath.splitext(file)[1] and is_file(file):  # a table of one row
            value = [value]
        elif is_named_lines:
            return _json_lines(text)
        else:  # the rows may be wrapped, as in {"data": [...]}
            inner = [item for item in value.values() if isinstance(item, list | dict)]
            value = max(inner, key=len, default=value)
    if isinstance(value, dict):
        return _json_map(name, value)
    if not (isinstance(value, list) and all(isinstance(entry, dict) for entry in value)):
        raise ValueError('must be a list of objects with "file_name" and "text", or map each file to its caption')
    table = _Table()
    for number, entry in enumerate(value, 1):
        table.add(f"entry {number}", entry)
    return table


def _json_lines(text: str) -> _Table:
    table = _Table()
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            entry = None
        if not isinstance(entry, dict):
            raise ValueError(f"must have one JSON object on each line: fix line {number}")
        table.add(f"line {number}", entry)
    return table


def _json_map(name: str, entries: dict[str, Any]) -> _Table:
    """Read an object whose keys are the files. Each value is a caption, a list of them, or an object of columns."""
    texts = [as_text(value) for value in entries.values() if _is_caption(value)]
    holds_captions = columns.ABOUT_CAPTIONS.search(posixpath.basename(name)) or columns.are_phrases(texts)
    table = _Table()
    for file, value in entries.items():
        entry = {"text" if holds_captions and _is_caption(value) else "value": value}
        if isinstance(value, dict):
            entry = value
            if _is_caption(value.get("tags")) and not value.keys() & {"text", "prompt", "captions", "description"}:
                parts = [as_text(value.get("caption")), as_text(value["tags"])]  # kohya's trainer joins them
                entry = value | {"caption": ", ".join(filter(None, parts))}
        table.add(f"the entry {file[:100]}", entry | {"file_name": file})
    return table


def _csv_table(text: str, is_file: IsFile) -> _Table:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # the caption limit applies later
    delimiter, header_index = _find_header(text, is_file)
    if text.count('"') % 2 and _ends_inside_quotes(text, delimiter):
        raise ValueError("has a quote that is never closed: fix it, or save the file from a spreadsheet")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header = next(itertools.islice(reader, header_index, None))
    keys = list(map(column_key, header))
    table = _Table()
    for key, title in zip(keys, header, strict=True):
        table.titles.setdefault(key, title)
    for cells in reader:
        if not any(cells) or (len(cells) == len(keys) and list(map(column_key, cells)) == keys):
            continue  # joined tables repeat their header
        place = f"line {reader.line_num}"
        if any(cells[len(keys) :]):  # typed by hand, with no quotes around the commas
            table.overflow = table.overflow or place
            cells[len(keys) - 1 :] = [f"{delimiter} ".join(filter(None, cells[len(keys) - 1 :]))]
        row = {key: "" for key in (*FILE_COLUMNS, *CAPTION_COLUMNS) if key in table.titles}
        table.rows.append(row | dict(reversed(list(zip(keys, cells, strict=False)))))  # of equal names, the first
        table.places.append(place)
    return table


def _find_header(text: str, is_file: IsFile) -> tuple[str, int]:
    """Return the delimiter, and the index of the row that names the columns."""

    def has_any(row: list[str], names: tuple[str, ...]) -> bool:
        return len(row) > 1 and any(column_key(cell) in names for cell in row)

    def is_above_first_file(rows: list[list[str]], index: int) -> bool:
        below = next(filter(any, rows[index + 1 :]), [])
        has_file_above = any(is_file(cell) for row in rows[: index + 1] for cell in row)
        return sum(map(bool, rows[index])) > 1 and any(map(is_file, below)) and not has_file_above

    signs: list[Callable[[list[list[str]], int], bool]] = [
        lambda rows, index: has_any(rows[index], FILE_COLUMNS) and has_any(rows[index], CAPTION_COLUMNS),
        lambda rows, index: has_any(rows[index], FILE_COLUMNS),
        is_above_first_file,
    ]
    for is_header, delimiter in itertools.product(signs, _DELIMITERS):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = list(itertools.islice(reader, _HEADER_ROWS))
        for index in range(len(rows)):
            if is_header(rows, index):
                return delimiter, index
    raise ValueError(_NEEDS_HEADER)


def _ends_inside_quotes(text: str, delimiter: str) -> bool:
    """Detect a quote that is never closed. The csv module would take the rest of the file for one caption."""
    *_, last = csv.reader(io.StringIO(text + "\nend"), delimiter=delimiter, skipinitialspace=True)
    return last != ["end"]
