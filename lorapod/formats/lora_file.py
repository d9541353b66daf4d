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
from lorapod.config.from_lora import noise_level_of
from lorapod.config.schema import ProcessConfig
from lorapod.core.advice import key_or_label
from lorapod.core.errors import JobError
from lorapod.core.settings import absolute_path
from lorapod.core.urls import is_link, label
from lorapod.formats.safetensors_header import Header, HeaderError, read_header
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


def starting_error(name: str, problem: str) -> JobError:
    """Return the error for a file that a job cannot start from. `problem` follows its name, and ends with the fix."""
    return JobError("weights", f"The LoRA {name} {problem}.")


def source_name(source: str) -> str:
    """Return what messages call a starting LoRA."""
    return f"({label(source)})" if is_link(source) else Path(source).name


def pretrained_sources(model: Model, process: ProcessConfig) -> dict[Expert, str]:
    """Return the path or link that each trained expert starts from.

    If only one file of a Wan 2.2 pair is given, the other is found by its name.
    """
    sources = [source for source in process.network.pretrained_lora_path if source]
    if len(sources) > len(model.experts):
        raise JobError("invalid_request", f"Two starting LoRAs are given, but {model.key} takes one. Remove one.")
    experts = trained_experts(model, process) if sources else ()
    if [noise_level_of(source) for source in sources] == ["low", "high"]:
        raise JobError("invalid_request", "pretrained_lora_path lists the low-noise file first. Swap the two files.")
    if len(sources) > 1:
        return {expert: sources[model.experts.index(expert)] for expert in experts}
    return {expert: _source_for(expert, sources[0]) for expert in experts}


def pretrained_files(model: Model, process: ProcessConfig) -> dict[Expert, Path]:
    """Return the file that each trained expert starts from. Raise if one is missing or incomplete."""
    files = {expert: absolute_path(source) for expert, source in pretrained_sources(model, process).items()}
    for path in files.values():
        header_of(path)
    return files


def header_of(path: Path) -> Header:
    """Read the header of a starting LoRA. Raise unless it is a complete safetensors file."""
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        problem = "is not a file" if os.path.lexists(path) else "does not exist"
        fix = "Give the path or the link of a LoRA's .safetensors file"
        if re.search("high|low", path.name, re.IGNORECASE):
            fix += ". Keep a pair's two files in one folder, "
            fix += "or list both, high noise first. One file for both is listed twice"
        raise starting_error(str(path), f"{problem}. {fix}")
    try:
        return read_header(path)
    except HeaderError as error:
        raise starting_error(str(path), str(error)) from None


def _source_for(expert: Expert, source: str) -> str:
    """Return the expert's own file, if `source` is named as one of a pair."""
    if not expert.name:
        return source
    if not is_link(source):
        return _EXPERT_SUFFIX.sub(f"_{expert.name}", source)
    suffix = _EXPERT_SUFFIX.search(source.partition("?")[0])
    if suffix and suffix[0] != f"_{expert.name}":
        raise starting_error(source_name(source), "is one file of a pair. List both links, high noise first")
    return source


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
                "diverged",
                f"Training diverged: {path} has NaN or infinite weights (at {name}). "
                f"Lower {key_or_label('learning_rate')}.",
            )
        is_nonzero[name] = bool((bits << 1).any())  # the shift drops the sign, so -0.0 counts as zero
    if must_have_learned and not _has_learned(is_nonzero):
        raise JobError(
            "trainer",
            f"The LoRA {path} has learned nothing, and would not change any image. Raise {key_or_label('steps')} or "
            f"{key_or_label('learning_rate')}.",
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
