"""Writing LoRA files that both diffusers and ComfyUI load at the trained strength."""

import collections
import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

import lorapod
from lorapod.core.files import replacing
from lorapod.core.redact import Redactor
from lorapod.models import Expert, stock_model
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.model.denoiser import Denoiser
from lorapod_trainer.runtime.host_buffers import HostCopies

FORMAT = 1


def lora_key(denoiser: Denoiser, layer: str, letter: str) -> str:
    return f"{denoiser.family.lora_stem(layer)}.lora_{letter}.weight"


def lora_tensors(denoiser: Denoiser, expert: Expert, copies: HostCopies, dtype: torch.dtype) -> dict[str, Tensor]:
    """The content of an expert's file, as a copy on the host."""
    return {
        lora_key(denoiser, name, letter): copies.copy(f"lora/{expert.name}/{name}/{letter}", matrix, dtype)
        for name, pair in denoiser.loras[expert].matrices().items()
        for letter, matrix in zip("AB", pair, strict=True)
    }


def lora_metadata(job: TrainerJob, step: int, epoch: int) -> dict[str, str]:
    """Holds no time, path or step count to reach, so that a resumed job writes the same bytes. Nor any caption."""
    model, trigger = job.model, job.process.trigger_word
    values: dict[str, Any] = {
        "modelspec.title": job.outputs.name,
        "modelspec.license": model.licence,
        **job.meta,
        "format": "pt",
        "lorapod_format": FORMAT,
        "software": {"name": "lorapod", "version": lorapod.__version__},
        "training_info": {"step": step, "epoch": epoch},
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.architecture": f"{model.spec_architecture}/lora",
        "modelspec.implementation": "diffusers",
        "modelspec.resolution": f"{_resolution(job)}x{_resolution(job)}",
        **_kohya_keys(job, step, epoch),
    }
    if trigger:
        values["modelspec.trigger_phrase"] = trigger
        values["ss_tag_frequency"] = {f"1_{trigger}": {trigger: 1}}
    return {
        key: value if isinstance(value, str) else json.dumps(value, default=str)
        for key, value in Redactor().data(values).items()
    }


def _kohya_keys(job: TrainerJob, step: int, epoch: int) -> dict[str, Any]:
    model, train, rank = job.model, job.process.train, job.process.network.lora_rank
    items = [(dataset, item) for dataset in job.datasets for item in dataset.items if not item.held_out]
    regularising = sum(dataset.settings.is_reg for dataset, _ in items)
    buckets = collections.Counter(size for dataset, item in items for size in dataset.buckets_of(item, model))
    is_stock = stock_model(job.process.model.name_or_path) == model
    return {
        "ss_output_name": job.outputs.name,
        "ss_base_model_version": model.base_model_version,
        **({"ss_sd_model_name": model.makers_repo} if is_stock else {}),
        "ss_network_dim": rank,
        "ss_network_alpha": rank,  # the job's is folded into the weights, and some loaders would apply it again
        "ss_steps": step,
        "ss_epoch": epoch,
        "ss_learning_rate": train.lr,
        "ss_optimizer": train.optimizer,
        "ss_lr_scheduler": train.lr_scheduler,
        "ss_total_batch_size": train.batch_size * train.gradient_accumulation * train.gradient_accumulation_steps,
        "ss_seed": job.seed,
        "ss_num_train_images": len(items) - regularising,
        "ss_num_reg_images": regularising,
        "ss_resolution": str((_resolution(job),) * 2),
        "ss_bucket_info": {
            "buckets": {
                str(number): {"resolution": size, "count": count}
                for number, (size, count) in enumerate(sorted(buckets.items()))
            }
        },
    }


def _resolution(job: TrainerJob) -> int:
    return max(max(dataset.resolution) for dataset in job.process.datasets)


def write_lora(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> None:
    """With the hashes by which LoRA managers know a file, taken as if it had only its ss_ metadata.

    The header is written here, as safetensors orders the metadata at random: equal LoRAs are equal files.
    """
    with replacing(path, durable=True) as partial:
        bare_path = partial.with_suffix(".bare")
        safetensors.torch.save_file(tensors, bare_path, {k: v for k, v in metadata.items() if k.startswith("ss_")})
        with bare_path.open("rb") as bare, partial.open("wb") as file:
            header = json.loads(bare.read(int.from_bytes(bare.read(8), "little")))
            data_start = bare.tell()
            hashes = {"sshs_model_hash": hashlib.file_digest(bare, "sha256").hexdigest()}
            hashes["modelspec.hash_sha256"] = f"0x{hashes['sshs_model_hash']}"
            bare.seek(0x100000)
            hashes["sshs_legacy_hash"] = hashlib.sha256(bare.read(0x10000)).hexdigest()[:8]
            header["__metadata__"] = dict(sorted({**metadata, **hashes}.items()))
            text = json.dumps(header, separators=(",", ":")).encode()
            text += b" " * (-len(text) % 8)
            file.write(len(text).to_bytes(8, "little") + text)
            bare.seek(data_start)
            shutil.copyfileobj(bare, file, 2**22)
