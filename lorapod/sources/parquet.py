"""Unpacking of parquet tables that have an image column."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from arro3.core import DataType, Schema
from arro3.io import read_parquet

from lorapod.data.captions.caption_columns import CAPTION_COLUMNS
from lorapod.sources.folder import BudgetedFolder, SourceError

_NOT_A_CAPTION = re.compile(r"file|name|path|url|hash|key|licen[cs]e|(^|_)u?u?id$", re.IGNORECASE)
_TEXT_TYPES = (DataType.string(), DataType.large_string())


def unpack(tables: list[Path], folder: BudgetedFolder) -> None:
    """Write each picture to a file that is named by its row number, and all captions to a metadata.jsonl."""
    row_number = 0
    with (folder.root / "metadata.jsonl").open("w") as metadata:
        for path in tables:
            for picture, caption in _read_rows(path):
                name = f"{row_number:06d}.image"
                row_number += 1
                folder.write(name, io.BytesIO(picture))
                line = json.dumps({"file_name": name, "text": caption}, default=str) + "\n"
                folder.budget.spend(size=len(line))
                metadata.write(line)


def _read_rows(path: Path) -> Iterator[tuple[bytes, Any]]:
    """Yield each row's picture and caption. An empty cell gives an empty picture, which the scan reports as bad."""
    try:
        with path.open("rb") as file:
            rows = read_parquet(file, batch_size=1)
            image_column, caption_column = _choose_columns(rows.schema)
            for row in rows:
                (picture,) = row[image_column].to_pylist()
                if isinstance(picture, dict):
                    picture = picture["bytes"]
                caption = row[caption_column].to_pylist()[0] if caption_column else None
                if isinstance(caption, bytes):
                    caption = caption.decode(errors="replace")
                yield picture or b"", caption
    except (SourceError, MemoryError, GeneratorExit, KeyboardInterrupt):
        raise
    except BaseException:  # the library reports damage as a Rust panic, whose class is no Exception and has no module
        raise SourceError(f"has a damaged parquet file ({path.name}). Upload that file again") from None


def _choose_columns(schema: Schema) -> tuple[str, str | None]:
    """Return the names of the image column and of the caption column, if there is one. Raise if either is unclear."""
    images = _image_columns(schema)
    named_captions = [name for wanted in CAPTION_COLUMNS for name in schema.names if name.lower() == wanted]
    texts = [name for name, kind in zip(schema.names, schema.types, strict=True) if kind in _TEXT_TYPES]
    captions = named_captions[:1] or [name for name in texts if not _NOT_A_CAPTION.search(name)]
    if len(images) != 1 or len(captions) > 1:
        raise SourceError(
            f"has the columns {', '.join(schema.names[:20])}. "
            'Name the column of pictures "image" and the column of captions "text"'
        )
    return images[0], captions[0] if captions else None


def _image_columns(schema: Schema) -> list[str]:
    """Return the columns that may hold the pictures. A column called "image" is preferred to all others."""
    columns = zip(schema.names, schema.types, strict=True)
    names = [name for name, kind in columns if _holds_bytes(kind) and name.lower() not in CAPTION_COLUMNS]
    return [name for name in names if name.lower() == "image"] or names


def _holds_bytes(column_type: DataType) -> bool:
    if DataType.is_struct(column_type):  # this is how the `datasets` library stores a picture
        return any(field.name == "bytes" for field in column_type.fields)
    return column_type in (DataType.binary(), DataType.large_binary())
