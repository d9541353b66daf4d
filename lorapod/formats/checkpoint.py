"""The format of a checkpoint file, and reading it without torch.

A checkpoint is one safetensors file. Its metadata holds `lorapod_checkpoint` (the format), `job` (JSON: the step
and the fingerprint), `state` (JSON: the trainer's state, in which {"tensor": name} stands for a tensor) and
`crc32`, which covers both texts and every tensor.

Format 2 added the scores to the state's `history`, and its `picks` are the weights that the scores chose. In format 1
they are those with the lowest validation loss, and are not used.
"""

import contextlib
import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from lorapod.core.errors import JobError
from lorapod.core.validation import is_oversized

FORMAT = 2
CHECKPOINTS_TO_KEEP = 2  # the newest, and one to fall back on if that is damaged
_DAMAGE_ERRORS = (safetensors.SafetensorError, KeyError, TypeError, ValueError, AttributeError, RecursionError)
Fingerprint = dict[str, Any]  # what must stay the same for a job to resume


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    path: Path
    step: int
    fingerprint: Fingerprint
    state: dict[str, Any]


def checkpoint_metadata(
    step: int, fingerprint: Fingerprint, state: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> dict[str, str]:
    """Build the safetensors metadata for a checkpoint that holds `arrays`."""
    texts = {"job": json.dumps({"step": step, "fingerprint": fingerprint}), "state": json.dumps(state)}
    return {"lorapod_checkpoint": str(FORMAT), **texts, "crc32": _checksum(texts, sorted(arrays.items()))}


def read_checkpoint(path: Path) -> Checkpoint | None:
    """Read a checkpoint and verify its checksum, which reads every byte. Return None if it is missing or damaged."""
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata()
            require_known_format(int(metadata["lorapod_checkpoint"]), FORMAT, path.name)
            arrays = ((name, file.get_tensor(name)) for name in sorted(file.keys()))
            if metadata["crc32"] != _checksum(metadata, arrays):
                return None
        job = json.loads(metadata["job"])
        state = json.loads(metadata["state"])
        step = job["step"]
        fingerprint = job["fingerprint"]
    except (*_DAMAGE_ERRORS, FileNotFoundError):
        return None
    has_right_types = isinstance(step, int) and isinstance(fingerprint, dict) and isinstance(state, dict)
    if not has_right_types or is_oversized(job):
        return None
    return Checkpoint(path=path, step=step, fingerprint=fingerprint, state=state)


def newest_precision(paths: Mapping[int, Path]) -> tuple[int, str | None]:
    """Return the step of the newest readable checkpoint, and the precision of its frozen weights.

    `paths` maps steps to files. Only their headers are read. If none is readable, the result is (0, None).
    """
    for step, path in sorted(paths.items(), reverse=True):
        with contextlib.suppress(*_DAMAGE_ERRORS, OSError):
            metadata = safetensors.safe_open(path, "np").metadata()
            state = json.loads(metadata["state"])
            return step, str(state["precision"])
    return 0, None


def require_known_format(file_format: int, newest_known: int, file_name: str) -> None:
    """Raise if a later release wrote the file. Otherwise it would be taken for a damaged one, and replaced."""
    if file_format > newest_known:
        raise JobError(
            "conflict",
            f"{file_name} was written by a newer lorapod (format {file_format}). Update lorapod, or choose another "
            "name for the job.",
        )


def _checksum(texts: Mapping[str, str], arrays: Iterable[tuple[str, np.ndarray]]) -> str:
    crc = zlib.crc32(f"{texts['job']}\n{texts['state']}".encode())
    for name, array in arrays:
        crc = zlib.crc32(f"\n{name} {array.dtype} {list(array.shape)}".encode(), crc)
        crc = zlib.crc32(array.data, crc)
    return f"{crc:08x}"
