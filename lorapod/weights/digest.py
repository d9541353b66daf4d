"""Telling weights apart by their content, wherever they lie and however they are sharded."""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lorapod.formats.diffusers_folder import needed_files

_SAMPLE_BYTES = 2**15  # at each end of a tensor
_THREADS = 16  # a network volume answers each read slowly


def weights_digest(parts: Iterable[Path]) -> str:
    """Hash component folders or single files.

    The hash covers each tensor's name, type and shape, and the 32 KiB at either end of it. Training or merging
    changes those too, and hashing 57 GB would cost paid minutes.
    """
    tensors = [sorted(entry for file in _files(part) for entry in _tensor_digests(file)) for part in parts]
    return hashlib.sha256(json.dumps(tensors).encode()).hexdigest()


def _files(part: Path) -> list[Path]:
    if not part.is_dir():
        return [part]
    names = needed_files("transformer", (path.name for path in part.iterdir()))
    return [part / name for name in names if name.endswith(".safetensors")]


def _tensor_digests(path: Path) -> list[tuple[str, str]]:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)

        def tensor_digest(name: str) -> tuple[str, str]:
            tensor = header[name]
            start, end = (8 + header_bytes + offset for offset in tensor["data_offsets"])
            size = min(_SAMPLE_BYTES, end - start)
            ends = os.pread(file.fileno(), size, start) + os.pread(file.fileno(), size, end - size)
            return name, f"{tensor['dtype']} {tensor['shape']} {hashlib.sha256(ends).hexdigest()}"

        with ThreadPoolExecutor(_THREADS) as pool:
            return list(pool.map(tensor_digest, header))
