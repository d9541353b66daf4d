"""Writing LoRA files that both diffusers and ComfyUI load at the trained strength."""

import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import Tensor

import lorapod
from lorapod.errors import JobError
from lorapod.files import write_whole
from lorapod.redact import Redactor
from lorapod_trainer.denoiser import Denoiser
from lorapod_trainer.hardware import DTYPES
from lorapod_trainer.job import Job

log = logging.getLogger(__name__)
FORMAT = 1


def save_loras(job: Job, denoiser: Denoiser, *, step: int, epoch: int, final: bool) -> None:
    """One file for each trained expert. Older saves are pruned only once these are whole."""
    dtype = DTYPES[job.process.save.dtype]
    files = {}
    for expert, lora in denoiser.loras.items():
        tensors = {
            f"{denoiser.family.lora_stem(name)}.lora_{letter}.weight": matrix.to(dtype).cpu().contiguous()
            for name, pair in lora.matrices().items()
            for letter, matrix in zip("AB", pair, strict=True)
        }
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise JobError("diverged", f"The LoRA's weights are not finite at step {step}: lower learning_rate.")
        files[job.outputs.lora(expert, None if final else step)] = tensors
    for path, tensors in files.items():
        write_whole(path, _serialised(tensors, _metadata(job, step, epoch)), durable=True)
        log.info("Saved %s", path)
    if keep := job.process.save.max_step_saves_to_keep:
        saves = job.outputs.saves()
        for old in job.outputs.saved_steps()[:-keep]:
            for path in saves[old]:
                path.unlink()


def _metadata(job: Job, step: int, epoch: int) -> dict[str, str]:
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


def _serialised(tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """With the two hashes by which LoRA managers know a file, taken as if it had only its ss_ metadata."""
    bare = memoryview(safetensors.torch.save(tensors, {k: v for k, v in metadata.items() if k.startswith("ss_")}))
    hashes = {
        "sshs_model_hash": hashlib.sha256(bare[8 + int.from_bytes(bare[:8], "little") :]).hexdigest(),
        "sshs_legacy_hash": hashlib.sha256(bare[0x100000:0x110000]).hexdigest()[:8],
    }
    return safetensors.torch.save(tensors, {**metadata, **hashes})
