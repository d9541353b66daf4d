"""The checkpoint file, as far as it can be read without torch.

Format 1 is one safetensors file. Its metadata holds `lorapod_checkpoint` (the format), `job` (JSON: the step
and the fingerprint), `state` (JSON: the trainer's state, in which {"tensor": name} stands for a tensor) and
`crc32`, which covers both texts and every tensor.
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

FORMAT = 1
KEPT = 2  # the newest, and one to fall back on
_DAMAGE = (safetensors.SafetensorError, KeyError, TypeError, ValueError, AttributeError, RecursionError)
Fingerprint = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    path: Path
    step: int
    fingerprint: Fingerprint
    state: dict[str, Any]


def metadata_of(
    step: int, fingerprint: Fingerprint, state: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> dict[str, str]:
    texts = {"job": json.dumps({"step": step, "fingerprint": fingerprint}), "state": json.dumps(state)}
    return {"lorapod_checkpoint": str(FORMAT), **texts, "crc32": _checksum(texts, sorted(arrays.items()))}


def read_checkpoint(path: Path) -> Checkpoint | None:
    """None if it is damaged. Reads every byte."""
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata()
            require_known_format(int(metadata["lorapod_checkpoint"]), FORMAT, path.name)
            if metadata["crc32"] != _checksum(metadata, ((key, file.get_tensor(key)) for key in sorted(file.keys()))):
                return None
        job, state = json.loads(metadata["job"]), json.loads(metadata["state"])
        step, fingerprint = job["step"], job["fingerprint"]
    except (*_DAMAGE, FileNotFoundError):
        return None
    if not (isinstance(step, int) and isinstance(fingerprint, dict) and isinstance(state, dict)) or is_oversized(job):
        return None
    return Checkpoint(path=path, step=step, fingerprint=fingerprint, state=state)


def newest_precision(paths: Mapping[int, Path]) -> tuple[int, str | None]:
    """The step, and the precision of the frozen weights, from the header alone. `paths` is by step."""
    for step, path in sorted(paths.items(), reverse=True):
        with contextlib.suppress(*_DAMAGE, OSError):
            state = json.loads(safetensors.safe_open(path, "np").metadata()["state"])
            return step, str(state["precision"])
    return 0, None


def require_known_format(found: int, newest: int, what: str) -> None:
    """A later release's file must not be taken for a damaged one, and replaced."""
    if found > newest:
        raise JobError(
            "conflict",
            f"{what} was written by a newer lorapod (format {found}): update this one, or choose another name.",
        )


def _checksum(texts: Mapping[str, str], arrays: Iterable[tuple[str, np.ndarray]]) -> str:
    crc = zlib.crc32(f"{texts['job']}\n{texts['state']}".encode())
    for name, array in arrays:
        crc = zlib.crc32(f"\n{name} {array.dtype} {list(array.shape)}".encode(), crc)
        crc = zlib.crc32(array.data, crc)
    return f"{crc:08x}"
