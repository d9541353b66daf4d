"""Writing adapter files that both diffusers and ComfyUI load at the trained strength."""

import collections
import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

import lorapod
from lorapod.core.files import atomic_path
from lorapod.core.redact import Redactor
from lorapod.formats.safetensors_header import encode_header
from lorapod.models import stock_model
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.model.adapters import adapter_type

FORMAT = 1
_LEGACY_HASH_START = 0x100000
_LEGACY_HASH_BYTES = 0x10000
_COPY_BYTES = 2**22


def file_metadata(job: TrainerJob, step: int, epoch: int) -> dict[str, str]:
    """Return the metadata of an adapter file.

    It holds no caption. It also holds no time, path or total of steps, so that a resumed job writes the same bytes.
    """
    model = job.model
    network = job.process.network
    resolution = _resolution(job)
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
        "modelspec.resolution": f"{resolution}x{resolution}",
        **_kohya_metadata(job, step, epoch),
        **adapter_type(network).file_metadata(network),
    }
    triggers = job.process.trigger_words
    if triggers:
        values["modelspec.trigger_phrase"] = ", ".join(triggers)
        values["ss_tag_frequency"] = {f"1_{trigger}": {trigger: 1} for trigger in triggers}
    return {
        key: value if isinstance(value, str) else json.dumps(value, default=str)
        for key, value in Redactor().data(values).items()
    }


def _kohya_metadata(job: TrainerJob, step: int, epoch: int) -> dict[str, Any]:
    """Return the `ss_` entries, which kohya's trainer defined and LoRA managers read."""
    model = job.model
    train = job.process.train
    resolution = _resolution(job)
    items = [(dataset, item) for dataset in job.datasets for item in dataset.items if not item.held_out]
    regularisation_count = sum(dataset.settings.is_reg for dataset, _ in items)
    buckets = collections.Counter(size for dataset, item in items for size in dataset.buckets_of(item, model))
    values = {
        "ss_output_name": job.outputs.name,
        "ss_base_model_version": model.base_model_version,
        "ss_steps": step,
        "ss_epoch": epoch,
        "ss_learning_rate": train.lr,
        "ss_optimizer": train.optimizer,
        "ss_lr_scheduler": train.lr_scheduler,
        "ss_total_batch_size": train.batch_size * train.gradient_accumulation * train.gradient_accumulation_steps,
        "ss_seed": job.seed,
        "ss_num_train_images": len(items) - regularisation_count,
        "ss_num_reg_images": regularisation_count,
        "ss_resolution": str((resolution, resolution)),
        "ss_bucket_info": {
            "buckets": {
                str(number): {"resolution": size, "count": count}
                for number, (size, count) in enumerate(sorted(buckets.items()))
            }
        },
    }
    base = job.process.model
    if stock_model(base.name_or_path) == model and not base.low_noise_name_or_path:
        values["ss_sd_model_name"] = model.makers_repo
    return values


def _resolution(job: TrainerJob) -> int:
    return max(max(dataset.resolution) for dataset in job.process.datasets)


def write_adapter_file(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write a safetensors file, with the hashes by which LoRA managers identify it.

    The hashes are those of a bare file, which has only the `ss_` metadata. The header is written here because
    safetensors orders the metadata at random, and equal adapters should give equal files.
    """
    kohya_metadata = {key: value for key, value in metadata.items() if key.startswith("ss_")}
    with atomic_path(path, durable=True) as partial:
        bare_path = partial.with_suffix(".bare")
        safetensors.torch.save_file(tensors, bare_path, kohya_metadata)
        with bare_path.open("rb") as bare, partial.open("wb") as file:
            header_size = int.from_bytes(bare.read(8), "little")
            header = json.loads(bare.read(header_size))
            data_start = bare.tell()

            data_hash = hashlib.file_digest(bare, "sha256").hexdigest()
            bare.seek(_LEGACY_HASH_START)
            hashes = {
                "sshs_model_hash": data_hash,
                "modelspec.hash_sha256": f"0x{data_hash}",
                "sshs_legacy_hash": hashlib.sha256(bare.read(_LEGACY_HASH_BYTES)).hexdigest()[:8],
            }
            header["__metadata__"] = dict(sorted({**metadata, **hashes}.items()))

            file.write(encode_header(header))
            bare.seek(data_start)
            shutil.copyfileobj(bare, file, _COPY_BYTES)
