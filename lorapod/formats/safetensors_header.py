"""The header of a safetensors file, which lists its tensors. Reading it needs neither torch nor the file's data."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, TypeAdapter

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_LENGTH_BYTES = 8
_CONVERT = "Give a .safetensors file"
_OTHER_FORMATS = {
    b"GGUF": "is a GGUF file, which lorapod cannot read. Give its .safetensors version in bf16, fp16 or fp8",
    b"PK\x03\x04": f"is a zip archive or a pickled checkpoint (.ckpt, .pt), which is never loaded. {_CONVERT}",
    b"\x80\x02": f"is a pickled checkpoint (.ckpt, .pt), which is never loaded. {_CONVERT}",
    b"version https://git-lfs": "is only a Git LFS pointer. Download the file itself",
    b"<": "is a web page, such as a login page, instead of a file. Use the file's direct download link",
}


class HeaderError(Exception):
    """A file that cannot be used. The text follows the file's name, gives the fix, and has no final full stop."""


@dataclass(frozen=True)
class TensorEntry:
    dtype: str  # as safetensors names it, such as "BF16" or "F8_E4M3"
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class Header:
    tensors: Mapping[str, TensorEntry]
    metadata: Mapping[str, str]
    file_bytes: int  # of the whole file


_TENSORS = TypeAdapter(dict[str, TensorEntry])
_METADATA = TypeAdapter(dict[str, str])


def header_bytes(start: bytes) -> int:
    """Return how many bytes hold the header of a file that starts with these. Raise if it has another format."""
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length < MAX_HEADER_BYTES and start[_LENGTH_BYTES:].startswith(b"{"):
        return _LENGTH_BYTES + length
    for magic, problem in _OTHER_FORMATS.items():
        if start.lstrip().startswith(magic):
            raise HeaderError(problem)
    raise HeaderError(f"is not a safetensors file. {_CONVERT}")


def parse_header(start: bytes, actual_bytes: int | None) -> Header:
    """Read the header from a file's first bytes. Raise unless it agrees with the file's size, if that is known."""
    end = header_bytes(start)
    if len(start) < end:
        raise HeaderError("is truncated inside its header. Download or upload it again")
    try:
        entries = json.loads(start[_LENGTH_BYTES:end])
        metadata = _METADATA.validate_python(entries.pop("__metadata__", None) or {})
        tensors = _TENSORS.validate_python(entries)
    except (ValueError, RecursionError):
        raise HeaderError("has a damaged header. Download or upload it again") from None
    file_bytes = end + max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
    if actual_bytes not in (None, file_bytes):
        problem = "truncated" if (actual_bytes or 0) < file_bytes else "damaged"
        raise HeaderError(
            f"is {problem}: it has {actual_bytes:,} bytes, but its header describes {file_bytes:,}. Download or "
            "upload it again"
        )
    return Header(tensors, metadata, file_bytes)


def read_header(path: Path) -> Header:
    """Read the header of a file on this machine. Raise unless the file is complete."""
    try:
        with path.open("rb") as file:
            count = header_bytes(file.read(64))
            file.seek(0)
            return parse_header(file.read(count), path.stat().st_size)
    except OSError as error:
        raise HeaderError(f"cannot be read ({error.strerror}). Check the path") from None


def encode_header(header: Mapping[str, Any]) -> bytes:
    """Return a safetensors header: its length, and then JSON that is padded to a multiple of 8 bytes."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
