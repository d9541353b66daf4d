"""Telling weights apart by their content, wherever they lie and however they are sharded."""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lorapod.formats.diffusers_folder import needed_files

_WINDOW = 2**15
_THREADS = 16  # a network volume answers each read slowly


def weights_digest(parts: Iterable[Path]) -> str:
    """Of component folders or single files. It covers each tensor's name, type and shape, and the 32 KiB at
    either end of it: training or merging changes those too, and hashing 57 GB would cost paid minutes."""
    tensors = [sorted(entry for file in _files(part) for entry in _tensor_digests(file)) for part in parts]
    return hashlib.sha256(json.dumps(tensors).encode()).hexdigest()


def _files(part: Path) -> list[Path]:
    if not part.is_dir():
        return [part]
    names = needed_files("transformer", (path.name for path in part.iterdir()))
    return [part / name for name in names if name.endswith(".safetensors")]


def _tensor_digests(path: Path) -> list[tuple[str, str]]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)

        def ends(name: str) -> tuple[str, str]:
            start, end = (8 + length + offset for offset in header[name]["data_offsets"])
            size = min(_WINDOW, end - start)
            data = os.pread(file.fileno(), size, start) + os.pread(file.fileno(), size, end - size)
            return name, f"{header[name]['dtype']} {header[name]['shape']} {hashlib.sha256(data).hexdigest()}"

        with ThreadPoolExecutor(_THREADS) as pool:
            return list(pool.map(ends, header))
