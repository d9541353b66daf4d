"""Checking a saved LoRA without torch."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from lorapod.errors import JobError

# dtype -> the unsigned type of its width, and its exponent bits, which are all set in inf and NaN
_FLOATS = {"F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80), "F32": ("<u4", 0x7F800000)}
_UP_MATRICES = (".lora_B.weight", ".lora_up.weight")


def step_of(path: Path) -> int:
    """The step in a LoRA's metadata, or 0."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return int(json.loads(file.metadata()["training_info"])["step"])
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError):
        return 0


def verified_lora(path: Path, *, must_have_learned: bool = True) -> dict[str, Any]:
    """The file's entry in the result. Raises unless it loads, is finite and has learned something."""
    try:
        data = path.read_bytes()
        tensors = safetensors.deserialize(data)
    except FileNotFoundError:
        raise JobError(
            "trainer", f"The trainer ended without writing {path}: the worker's log has its output."
        ) from None
    except safetensors.SafetensorError as error:
        raise JobError("trainer", f"{path} does not load ({error}): check the disk, and send the job again.") from None
    learned = False
    for name, tensor in tensors:
        if tensor["dtype"] not in _FLOATS:
            continue
        unsigned, exponent = _FLOATS[tensor["dtype"]]
        bits = np.frombuffer(tensor["data"], unsigned)
        if ((bits & exponent) == exponent).any():
            raise JobError("diverged", f"{path} holds NaN or infinite weights ({name}): lower learning_rate.")
        learned = learned or (name.endswith(_UP_MATRICES) and bool((bits << 1).any()))  # shifts out the sign
    if must_have_learned and not learned:
        raise JobError(
            "trainer", f"{path} has learned nothing, as every B matrix is zero: raise steps or learning_rate."
        )
    return {"path": str(path), "sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}
