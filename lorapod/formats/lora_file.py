"""Finding and checking LoRA files without torch."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from lorapod.config.checks import trained_experts
from lorapod.config.schema import ProcessConfig
from lorapod.core.errors import JobError
from lorapod.core.settings import absolute
from lorapod.formats.diffusers_folder import is_whole_safetensors
from lorapod.models import Expert, Model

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


def pretrained_files(model: Model, process: ProcessConfig) -> dict[Expert, Path]:
    """The file that each trained expert starts from. One of a Wan 2.2 pair stands for both."""
    given, experts = (
        [absolute(path) for path in process.network.pretrained_lora_path if path],
        trained_experts(model, process),
    )
    if len(given) > len(model.experts):
        raise JobError("invalid_request", f"pretrained_lora_path lists two files, but {model.key} takes one.")
    files = {}
    for expert in experts if given else ():
        path = given[model.experts.index(expert)] if given[1:] else given[0]
        if expert.name and not given[1:]:
            path = path.with_name(re.sub(r"_(high|low)_noise(?=\.safetensors$)", f"_{expert.name}", path.name))
        if not is_whole_safetensors(path):
            problem = "is not a whole safetensors file" if os.path.lexists(path) else "does not exist"
            pair = ", or list both experts' files, high noise first" if expert.name else ""
            raise JobError("weights", f"pretrained_lora_path {path} {problem}: give a LoRA's file{pair}.")
        files[expert] = path
    return files


def verified_lora(path: Path, *, must_have_learned: bool = True, copy: Path | None = None) -> dict[str, Any]:
    """Its checksum and size. Raises unless it loads, is finite and has learned something. A `copy` is read instead."""
    try:
        data = (copy or path).read_bytes()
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
    return {"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}
