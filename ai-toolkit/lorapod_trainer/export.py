"""Writing LoRA files that both diffusers and ComfyUI load at the trained strength."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

import lorapod
from lorapod.files import replacing
from lorapod.models import Expert
from lorapod.redact import Redactor
from lorapod_trainer.denoiser import Denoiser
from lorapod_trainer.hardware import DTYPES
from lorapod_trainer.host import HostCopies
from lorapod_trainer.job import Job

FORMAT = 1


def lora_tensors(job: Job, denoiser: Denoiser, copies: HostCopies) -> dict[Expert, dict[str, Tensor]]:
    """The content of each trained expert's file, as a copy on the host."""
    dtype = DTYPES[job.process.save.dtype]
    return {
        expert: {
            f"{denoiser.family.lora_stem(name)}.lora_{letter}.weight": copies.copy(
                f"lora/{expert.name}/{name}/{letter}", matrix, dtype
            )
            for name, pair in lora.matrices().items()
            for letter, matrix in zip("AB", pair, strict=True)
        }
        for expert, lora in denoiser.loras.items()
    }


def lora_metadata(job: Job, step: int, epoch: int) -> dict[str, str]:
    values: dict[str, Any] = {
        **job.meta,
        "format": "pt",
        "lorapod_format": FORMAT,
        "software": {"name": "lorapod", "version": lorapod.__version__},
        "training_info": {"step": step, "epoch": epoch},
        "ss_output_name": job.outputs.name,
        "ss_base_model_version": job.model.base_model_version,
    }
    if trigger := job.process.trigger_word:
        values["ss_tag_frequency"] = {f"1_{trigger}": {trigger: 1}}
    return {
        key: value if isinstance(value, str) else json.dumps(value, default=str)
        for key, value in Redactor().data(values).items()
    }


def write_lora(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> None:
    """With the two hashes by which LoRA managers know a file, taken as if it had only its ss_ metadata.

    The header is written here, as safetensors orders the metadata at random: equal LoRAs are equal files.
    """
    with replacing(path, durable=True) as partial:
        bare_path = partial.with_suffix(".bare")
        safetensors.torch.save_file(tensors, bare_path, {k: v for k, v in metadata.items() if k.startswith("ss_")})
        with bare_path.open("rb") as bare, partial.open("wb") as file:
            header = json.loads(bare.read(int.from_bytes(bare.read(8), "little")))
            data_start = bare.tell()
            hashes = {"sshs_model_hash": hashlib.file_digest(bare, "sha256").hexdigest()}
            bare.seek(0x100000)
            hashes["sshs_legacy_hash"] = hashlib.sha256(bare.read(0x10000)).hexdigest()[:8]
            header["__metadata__"] = dict(sorted({**metadata, **hashes}.items()))
            text = json.dumps(header, separators=(",", ":")).encode()
            text += b" " * (-len(text) % 8)
            file.write(len(text).to_bytes(8, "little") + text)
            bare.seek(data_start)
            shutil.copyfileobj(bare, file, 2**22)
