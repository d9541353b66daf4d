"""A request with every file of this computer replaced by one that a worker can reach."""

import copy
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorapod.client.upload.archive import as_inline_files, pack
from lorapod.config.samples import apply_flags
from lorapod.core.errors import JobError
from lorapod.core.files import sha256
from lorapod.core.qtypes import split_qtype
from lorapod.core.settings import absolute
from lorapod.core.urls import is_link
from lorapod.core.validation import as_list
from lorapod.formats.lora_file import pretrained_files
from lorapod.formats.records import INPUT
from lorapod.preflight.validate import CheckedJob, PreparedJob

INLINE_BYTES = 9_000_000 - 10_000  # RunPod takes 10 MB; the rest of the body needs a little
_WORKERS_FOLDERS = ("/runpod-volume/", "/workspace/")
_SOURCE_PARAMS = ("dataset_path", "dataset_files", "control_path", "mask_path")


def is_workers_path(text: str) -> bool:
    return f"{text}/".startswith(_WORKERS_FOLDERS)


def is_remote_source(source: str) -> bool:
    """Whether a worker is to find it by itself."""
    return is_link(source) or (is_workers_path(source) and not os.path.lexists(source))


@dataclass
class Shipment:
    params: dict[str, Any]
    files: dict[str, Path] = field(default_factory=dict)  # for the store, by key

    @property
    def size(self) -> int:
        return len(json.dumps(self.params)) + sum(path.stat().st_size for path in self.files.values())

    def stored(self, path: Path) -> str:
        """The name stays in the key, for the worker's messages."""
        key = f"{INPUT}{sha256(path)[:16]}-{re.sub(r'[^A-Za-z0-9_.-]', '_', path.name)[-100:]}"
        self.files[key] = path
        return f"store://{key}"


def ship(job: CheckedJob, read: PreparedJob | None, folder: Path, *, may_inline: bool) -> Shipment:
    """A dataset that has not been `read` is left for the worker to fetch."""
    _require_far_weights(job)
    shipment = Shipment(copy.deepcopy(job.params.model_dump(exclude_none=True)))
    shipment.params.setdefault("config", {})
    _ship_pretrained(job, shipment)
    _ship_preview_controls(job, shipment)
    if read:
        _ship_datasets(read, shipment, folder, may_inline=may_inline)
    return shipment


def _ship_datasets(job: PreparedJob, shipment: Shipment, folder: Path, *, may_inline: bool) -> None:
    params = shipment.params
    for name in _SOURCE_PARAMS:
        params.pop(name, None)
    params["config"]["datasets"] = blocks = [
        {key: value for key, value in block.items() if not re.match(r"(folder|control|mask)_path", key)}
        for block in as_list(params["config"].get("datasets") or [{}])
    ]
    packs = [pack(job, dataset, folder / str(number)) for number, dataset in enumerate(job.datasets)]
    if may_inline and len(packs[0]) == 1 and (first := packs[0]["folder_path"]).stat().st_size < INLINE_BYTES:
        inline = {"dataset_files": as_inline_files(first)}
        if len(json.dumps(params | inline)) < INLINE_BYTES:
            params |= inline
            packs[0] = {}
    for block, archives in zip(blocks, packs, strict=True):
        block |= {key: shipment.stored(archive) for key, archive in archives.items()}


def _ship_pretrained(job: CheckedJob, shipment: Shipment) -> None:
    paths = [path for path in job.process.network.pretrained_lora_path if path]
    if all(map(is_remote_source, paths)):
        return
    if not any(map(is_remote_source, paths)):  # one of a pair stands for both, so each expert's is named
        files = pretrained_files(job.model, job.process)
        paths = [str(files.get(expert) or next(iter(files.values()))) for expert in job.model.experts]
    config, loras = shipment.params["config"], [_file(shipment, "pretrained_lora_path", path) for path in paths]
    config["network"] = (config.get("network") or {}) | {"pretrained_lora_path": loras}


def _ship_preview_controls(job: CheckedJob, shipment: Shipment) -> None:
    if job.process.train.disable_sampling:
        return
    items = [apply_flags(item, n).model_dump(exclude_none=True) for n, item in enumerate(job.process.sample.items)]
    if not any(key.startswith("ctrl_img") for item in items for key in item):
        return
    for item in items:
        item |= {key: _file(shipment, key, path) for key, path in item.items() if key.startswith("ctrl_img")}
    params = shipment.params
    if "sample_prompts" in params:
        params["sample_prompts"] = [{key: item[key] for key in item if key != "literal"} for item in items]
    else:
        samples = [item | {"literal": True} for item in items]
        params["config"]["sample"] = (params["config"].get("sample") or {}) | {"prompts": None, "samples": samples}


def _file(shipment: Shipment, name: str, text: str) -> str:
    if is_remote_source(text):
        return text
    if not os.path.isfile(path := absolute(text)):  # noqa: PTH113 (never raises)
        raise JobError("invalid_request", f"{name} {text} is not a file on this computer: correct the path.")
    return shipment.stored(path)


def _require_far_weights(job: CheckedJob) -> None:
    base = job.process.model
    named = [base.name_or_path, base.extras_name_or_path, base.assistant_lora_path, *base.model_paths.values()]
    for text in filter(None, [*named, split_qtype(base.qtype or "")[1]]):
        if not is_workers_path(text) and (text.startswith(("/", "~", ".")) or os.path.lexists(text)):
            raise JobError(
                "invalid_request",
                f"The weights {text} are on this computer, where a worker cannot read them: put them on the Hub and "
                "give owner/repo, or on a network volume and give their path under /runpod-volume.",
            )
