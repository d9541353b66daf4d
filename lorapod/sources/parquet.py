"""Turning parquet tables with an image column into files."""

import io
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lorapod.core.errors import is_disk_full
from lorapod.data.metadata import CAPTION_COLUMNS
from lorapod.sources.folder import Folder, SourceError

_NOT_A_CAPTION = re.compile(r"file|name|path|url|hash|key|licen[cs]e|(^|_)u?u?id$", re.IGNORECASE)


def unpack(tables: list[Path], folder: Folder) -> None:
    """Pictures are named by row number, and their captions go to a metadata.jsonl."""
    rows = 0
    with (folder.root / "metadata.jsonl").open("w") as metadata:
        for path in tables:
            try:
                table = pq.ParquetFile(path, buffer_size=2**20)
                groups = (table.metadata.row_group(n) for n in range(table.num_row_groups))
                folder.budget.check(files=table.metadata.num_rows, size=sum(g.total_byte_size for g in groups))
                image, text = _columns(table.schema_arrow)
                for batch in table.iter_batches(batch_size=8, columns=list(filter(None, (image, text)))):
                    for row in batch.to_pylist():
                        content = row[image]["bytes"] if isinstance(row[image], dict) else row[image]
                        name, rows = f"{rows:06d}.image", rows + 1
                        folder.write(name, io.BytesIO(content or b""))  # an empty cell is a bad file
                        caption = row.get(text)
                        caption = caption.decode(errors="replace") if isinstance(caption, bytes) else caption
                        line = json.dumps({"file_name": name, "text": caption}, default=str) + "\n"
                        folder.budget.spend(size=len(line))
                        metadata.write(line)
            except (pa.ArrowException, OSError) as error:
                if is_disk_full(error):
                    raise
                raise SourceError(f"has a damaged parquet file ({path.name}): upload it again") from None


def _columns(schema: pa.Schema) -> tuple[str, str | None]:
    def is_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):  # as the `datasets` library stores a picture
            return kind.get_field_index("bytes") >= 0
        return kind in (pa.binary(), pa.large_binary())

    images = [field.name for field in schema if is_bytes(field.type) and field.name.lower() not in CAPTION_COLUMNS]
    images = [name for name in images if name.lower() == "image"] or images
    texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
    texts = [name for name in texts if not _NOT_A_CAPTION.search(name)]
    named = [field.name for wanted in CAPTION_COLUMNS for field in schema if field.name.lower() == wanted]
    if len(images) != 1 or (not named and len(texts) > 1):
        raise SourceError(
            f"has the columns {', '.join(schema.names[:20])}: name the pictures image and the captions text"
        )
    return images[0], next(iter(named or texts), None)
