"""Finding and checking LoRA and LoKr files without torch."""

import collections
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from lorapod.config.checks import trained_experts
from lorapod.config.schema import NetworkConfig, ProcessConfig
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.settings import absolute_path
from lorapod.formats.diffusers_folder import is_whole_safetensors
from lorapod.models import Expert, Model

# For each dtype: the unsigned type of its width, and its exponent bits, which are all set in inf and NaN.
_FLOATS = {"F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80), "F32": ("<u4", 0x7F800000)}
_DOWN_MATRICES = (".lora_A.weight", ".lora_down.weight")
_UP_MATRICES = (".lora_B.weight", ".lora_up.weight")
_LOKR_MATRIX = ".lokr_"  # comes between a layer's name and that of its matrix
_EXPERT_SUFFIX = re.compile(r"_(high|low)_noise(?=\.safetensors$)")


def step_of(path: Path) -> int:
    """Return the step in a LoRA's metadata, or 0 if it cannot be read."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return int(json.loads(file.metadata()["training_info"])["step"])
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError):
        return 0


def pretrained_files(model: Model, process: ProcessConfig) -> dict[Expert, Path]:
    """Return the file that each trained expert starts from. Raise if one is missing, damaged or of another kind.

    If only one file of a Wan 2.2 pair is given, the other is found by its name.
    """
    paths = [absolute_path(path) for path in process.network.pretrained_lora_path if path]
    experts = trained_experts(model, process)
    if not paths:
        return {}
    if len(paths) > len(model.experts):
        raise JobError(
            "invalid_request", f"pretrained_lora_path lists two files, but {model.key} takes one. Remove one of them."
        )
    files = {}
    for expert in experts:
        if len(paths) > 1:
            path = paths[model.experts.index(expert)]
        elif expert.name:
            path = paths[0].with_name(_EXPERT_SUFFIX.sub(f"_{expert.name}", paths[0].name))
        else:
            path = paths[0]
        if not is_whole_safetensors(path):
            problem = "is not a complete safetensors file" if os.path.lexists(path) else "does not exist"
            fix = "Give the path or the link of a LoRA's .safetensors file."
            if expert.name:
                fix += " Keep the two experts' files in one folder, or list both, high noise first."
            raise JobError("weights", f"pretrained_lora_path {path} {problem}. {fix}")
        _check_kind(path, process.network)
        files[expert] = path
    return files


def _check_kind(path: Path, network: NetworkConfig) -> None:
    """Raise if a LoRA job would start from a LoKr, or a LoKr job from anything else."""
    try:
        with safetensors.safe_open(path, "np") as file:
            names = file.keys()
    except safetensors.SafetensorError as error:
        raise JobError("weights", f"pretrained_lora_path {path} does not load ({error}). Give another file.") from None
    is_lokr = any(_LOKR_MATRIX in name for name in names)
    if is_lokr == network.is_lokr:
        return
    problem = "is a LoKr, but this job trains a LoRA" if is_lokr else "is not a LoKr, but this job trains one"
    fix = f"Set {param_name('network_type')} to {'lokr' if is_lokr else 'lora'}, or give another file."
    raise JobError("weights", f"pretrained_lora_path {path.name} {problem}. {fix}")


def verified_lora(path: Path, *, must_have_learned: bool = True, copy: Path | None = None) -> dict[str, Any]:
    """Check that a file loads, is finite and has learned something, and return its checksum and size.

    If `copy` is given, that file is read instead. Errors still name `path`.
    """
    try:
        data = (copy or path).read_bytes()
        tensors = safetensors.deserialize(data)
    except FileNotFoundError:
        raise JobError(
            "trainer", f"The trainer ended without writing {path}. See the job's log.txt for the cause."
        ) from None
    except safetensors.SafetensorError as error:
        raise JobError(
            "trainer",
            f"The LoRA {path} is damaged and does not load ({error}). Check the disk, and send the job again.",
        ) from None
    is_nonzero = {}
    for name, tensor in tensors:
        # An alpha is not trained. ostris/ai-toolkit gives a LoKr of full rank one that is infinite in fp16.
        if tensor["dtype"] not in _FLOATS or name.endswith(".alpha"):
            continue
        unsigned, exponent = _FLOATS[tensor["dtype"]]
        bits = np.frombuffer(tensor["data"], unsigned)
        if ((bits & exponent) == exponent).any():
            raise JobError(
                "diverged", f"Training diverged: {path} has NaN or infinite weights (at {name}). Lower learning_rate."
            )
        is_nonzero[name] = bool((bits << 1).any())  # the shift drops the sign, so -0.0 counts as zero
    if must_have_learned and not _has_learned(is_nonzero):
        raise JobError(
            "trainer",
            f"The LoRA {path} has learned nothing, and would not change any image. Raise steps or learning_rate.",
        )
    return {"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}


def _has_learned(is_nonzero: Mapping[str, bool]) -> bool:
    """Return whether an adapter can have any effect, given which of its tensors are not all zeros.

    A LoRA has none until a B matrix leaves zero, and a LoKr has none until all matrices of a layer have. Another kind
    of adapter passes unless it is all zeros: the job has been paid for, and must not fail only because its keys are
    unknown here.
    """
    is_lora = any(name.endswith(_DOWN_MATRICES + _UP_MATRICES) for name in is_nonzero)
    if is_lora:
        return any(is_nonzero[name] for name in is_nonzero if name.endswith(_UP_MATRICES))
    lokr_layers = collections.defaultdict(list)
    for name in is_nonzero:
        if _LOKR_MATRIX in name:
            lokr_layers[name.partition(_LOKR_MATRIX)[0]].append(is_nonzero[name])
    if lokr_layers:
        return any(map(all, lokr_layers.values()))
    return any(is_nonzero.values())
