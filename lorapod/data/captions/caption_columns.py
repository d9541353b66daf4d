"""Telling which column of a table names the files, and which one holds their captions."""

import collections
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

CAPTION_COLUMNS = ("text", "caption", "prompt", "captions", "description")
FILE_COLUMNS = (
    *("filename", "file", "image", "imagepath", "filepath", "path", "imagefilename", "video", "name"),
    *("videopath", "mediapath", "imagefile", "videofile", "imagename", "img"),
)
CONTROL_COLUMN = re.compile(r"(control|conditioning|edit|source)(image)?(path|filename|image)\d?")
ABOUT_CAPTIONS = re.compile(r"caption|prompt|descri|text|tag|label|annot|meta", re.IGNORECASE)
_NOT_A_CAPTION = re.compile(
    r"file|name|path|url|link|hash|md5|sha\d|licen[cs]e|author|artist|credit|owner|photographer|copyright|source"
    r"|negative|split|status|date|time|created|modified|format|camera|^(key|u?u?id|size|type|make|model)$"
)
_REMARKS = re.compile(r"(note|comment|remark)s?")
_LETTERS = re.compile(r"[^\W\d_]{2}|[^\x00-\x7f]")
_LINK_OR_FILE = re.compile(r"\w+://\S+|\S+\.[A-Za-z]\w{1,3}|true|false|null|none|nan", re.IGNORECASE)
_PHRASE = re.compile(r"\w\W*\s\W*\w|[\u3040-\u9fff]{4}")  # Chinese and Japanese have no spaces

Cells = Mapping[str, Any]  # by `column_key`
IsFile = Callable[[str], bool]  # whether the dataset has a picture of this name or stem


class NoCaptionsError(ValueError):
    """A table is about something other than captions."""


class UnclearTableError(ValueError):
    """A table seems to hold captions, but it is not clear where."""


def column_key(column: str) -> str:
    """Reduce a column's name to its letters, so that "File Name" and "file_name" are the same."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", column).lower())


def first_of(row: Cells, columns: Iterable[str]) -> Any:
    """Return the first of these cells that is not blank, or else a blank one, or None if the row has none."""
    values = [row[column] for column in columns if row.get(column) is not None]
    return next((value for value in values if as_text(value)), values[0] if values else None)


def as_text(value: Any) -> str:
    """Return a cell as text. A list holds tags, or several captions."""
    if isinstance(value, list):
        return ", ".join(map(str, value)).strip()
    return "" if value is None else str(value).strip()


def file_columns(rows: Sequence[Cells], is_file: IsFile) -> tuple[str, ...]:
    """Return the usual columns of file names, unless only another column names the dataset's pictures."""
    if any(is_file(as_text(first_of(row, FILE_COLUMNS))) for row in rows):
        return FILE_COLUMNS
    has_caption_column = any(column in row for row in rows for column in CAPTION_COLUMNS)
    counts: collections.Counter[str] = collections.Counter()
    for row in rows:
        for column, value in row.items():
            if not column or column in CAPTION_COLUMNS or not isinstance(value, str | int):
                continue
            # Any numbered list would match 1.png and 2.png, so a bare stem counts only beside a known caption.
            if is_file(str(value)) and (has_caption_column or posixpath.splitext(str(value))[1]):
                counts[column] += 1
    return (counts.most_common(1)[0][0],) if counts else FILE_COLUMNS


def caption_columns(
    table: str, rows: Sequence[Cells], files: tuple[str, ...], titles: Mapping[str, str]
) -> tuple[str, ...]:
    """Return the columns of captions, best first. Rows without a usual one may have one other column of text.

    `titles` has each column's name as it is written. An error's text finishes "<table> ...".
    """
    known_rows = [row for row in rows if any(column in row for column in CAPTION_COLUMNS)]
    taken = {*files, *(column for row in known_rows for column in row)}
    texts: dict[str, list[str]] = collections.defaultdict(list)
    for row in rows:
        for column, value in row.items():
            if column not in taken and not _NOT_A_CAPTION.search(column) and _is_text(value):
                texts[column].append(as_text(value))

    if len(texts) > 1:
        texts = {column: values for column, values in texts.items() if not _REMARKS.fullmatch(column)} or texts
    named = [column for column in texts if ABOUT_CAPTIONS.search(column)]
    is_about_captions = bool(named or ABOUT_CAPTIONS.search(posixpath.basename(table)))
    if len(texts) == 1 and (is_about_captions or are_phrases(*texts.values())):
        return (*CAPTION_COLUMNS, *texts)
    if known_rows:
        return CAPTION_COLUMNS
    if texts and is_about_captions:
        columns = ", ".join([title for column, title in titles.items() if column in texts][:10])
        raise UnclearTableError(f'has several columns of text ({columns}): rename the one with the captions to "text"')
    columns = ", ".join(list(titles.values())[:10])
    raise NoCaptionsError(f'has no captions under {columns}: if one of these holds them, rename it to "text"')


def are_phrases(texts: Sequence[str]) -> bool:
    """Tell whether most of the texts have several words, as captions do and checksums or ratings do not."""
    return 2 * sum(bool(_PHRASE.search(text)) for text in texts) > len(texts)


def _is_text(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(part, str) and _is_text(part) for part in value)
    return isinstance(value, str) and bool(_LETTERS.search(value)) and not _LINK_OR_FILE.fullmatch(value.strip())
