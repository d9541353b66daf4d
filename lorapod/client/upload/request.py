"""The rewriting of a request for a remote worker, which cannot read this computer's files."""

import copy
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorapod.client.upload.archive import as_inline_files
from lorapod.client.upload.clean_picture import clean_picture
from lorapod.client.upload.subsets import pack_sources
from lorapod.config.concepts import dataset_entries
from lorapod.config.samples import apply_flags
from lorapod.config.schema import ModelConfig
from lorapod.config.single_files import is_single_file, local_file
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write, sha256
from lorapod.core.qtypes import split_qtype
from lorapod.core.settings import absolute_path
from lorapod.core.urls import is_link
from lorapod.core.validation import as_list
from lorapod.data.media import images
from lorapod.formats.lora_file import pretrained_files
from lorapod.formats.peft_config import self_contained
from lorapod.formats.records import INPUT_PREFIX
from lorapod.preflight.validate import CheckedJob, PreparedJob

INLINE_BYTES = 9_000_000 - 10_000  # RunPod accepts 10 MB. This keeps the body, with its other fields, under 9 MB.
_WORKER_FOLDERS = ("/runpod-volume/", "/workspace/")
_SOURCE_PARAMS = ("dataset_path", "dataset_files", "datasets", "control_path", "mask_path")
_SOURCE_KEY_PREFIXES = ("folder_path", "control_path", "mask_path")  # the same sources in a dataset's config


def is_worker_path(path: str) -> bool:
    """Tell whether a path lies in one of the folders that RunPod gives a worker."""
    return f"{path}/".startswith(_WORKER_FOLDERS)


def is_remote_source(source: str) -> bool:
    """Tell whether a worker is to fetch the source by itself: a link, or a worker's path that does not exist here."""
    return is_link(source) or (is_worker_path(source) and not os.path.lexists(source))


def safe_name(path: Path) -> str:
    """Return a file's name for the end of its key, so that the worker's messages can show it."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", path.name)[-100:]


@dataclass
class RemoteRequest:
    """The params for a remote worker, and the files that must be in the store before it starts."""

    params: dict[str, Any]
    files: dict[str, Path] = field(default_factory=dict)  # by their key in the store

    @property
    def upload_bytes(self) -> int:
        return len(json.dumps(self.params)) + sum(path.stat().st_size for path in self.files.values())

    def add_file(self, path: Path) -> str:
        """Add a file to the upload, and return the address at which the worker finds it."""
        key = f"{INPUT_PREFIX}{sha256(path)[:16]}-{safe_name(path)}"
        self.files[key] = path
        return f"store://{key}"


def build_remote_request(
    job: CheckedJob, scanned_job: PreparedJob | None, folder: Path, *, may_inline: bool
) -> RemoteRequest:
    """Replace each local file in the job's params with one that a worker can reach.

    Args:
        scanned_job: The job with its scanned datasets, or None to leave the datasets for the worker to fetch.
        folder: Where the datasets' archives and the copies of other pictures are written.
        may_inline: Whether a small dataset may travel in the request itself, instead of through the store.
    """
    refuse_local_weights(job.process.model)
    request = RemoteRequest(copy.deepcopy(job.params.model_dump(exclude_none=True)))
    request.params.setdefault("config", {})
    _add_pretrained_loras(request, job, folder / "loras")
    _add_preview_controls(request, job, folder / "previews")
    if scanned_job:
        _add_datasets(request, scanned_job, folder, may_inline=may_inline)
    return request


def _add_datasets(request: RemoteRequest, job: PreparedJob, folder: Path, *, may_inline: bool) -> None:
    params = request.params
    if job.params.datasets:  # They become entries of the config, where each has a default caption of its own.
        params["config"]["datasets"] = dataset_entries(params, has_inline_files="dataset_files" in params)
        params.pop("default_caption", None)
    for name in _SOURCE_PARAMS:
        params.pop(name, None)
    dataset_configs = [
        {key: value for key, value in dataset_config.items() if not key.startswith(_SOURCE_KEY_PREFIXES)}
        for dataset_config in as_list(params["config"].get("datasets") or [{}])
    ]
    params["config"]["datasets"] = dataset_configs

    archive_sets = pack_sources(job, folder)
    # `dataset_files` stands for the first dataset only, and has no place for masks.
    if may_inline and "mask_path" not in archive_sets[0]:
        inline_files = _inline_files_if_small(params, archive_sets[0]["folder_path"])
        if inline_files:
            params["dataset_files"] = inline_files
            archive_sets[0] = {}
    for dataset_config, archives in zip(dataset_configs, archive_sets, strict=True):
        for key, archive in archives.items():
            dataset_config[key] = request.add_file(archive)


def _inline_files_if_small(params: dict[str, Any], archive: Path) -> dict[str, str] | None:
    """Return the archive's files in base64, or None if they would make the request too large."""
    if archive.stat().st_size >= INLINE_BYTES:
        return None
    inline_files = as_inline_files(archive)
    if len(json.dumps(params | {"dataset_files": inline_files})) >= INLINE_BYTES:
        return None
    return inline_files


def _add_pretrained_loras(request: RemoteRequest, job: CheckedJob, folder: Path) -> None:
    sources = [source for source in job.process.network.pretrained_lora_path if source]
    key = "from_lora" if job.params.from_lora else "pretrained_lora_path"
    if sources and not any(map(is_remote_source, sources)):
        # On this computer, one file of a pair stands for both. The worker must be given each expert's file.
        file_by_expert = pretrained_files(job.model, job.process)
        first_file = next(iter(file_by_expert.values()))
        sources = [str(file_by_expert.get(expert) or first_file) for expert in job.model.experts]
    addresses = [
        source
        if is_remote_source(source)
        else request.add_file(self_contained(_local_file(key, source), folder / str(index)))
        for index, source in enumerate(sources)
    ]
    if job.params.from_lora:
        request.params[key] = addresses
    elif addresses != sources:
        config = request.params["config"]
        config["network"] = (config.get("network") or {}) | {key: addresses}


def _add_preview_controls(request: RemoteRequest, job: CheckedJob, folder: Path) -> None:
    if job.process.train.disable_sampling:
        return
    previews = [
        apply_flags(preview, index).model_dump(exclude_none=True)
        for index, preview in enumerate(job.process.sample.items)
    ]
    controls = [(preview, key) for preview in previews for key in preview if key.startswith("ctrl_img")]
    if not controls:
        return
    addresses: dict[str, str] = {}  # by source, as many prompts may share one picture
    for preview, key in controls:
        source = preview[key]
        if is_remote_source(source):
            continue
        if source not in addresses:
            addresses[source] = request.add_file(clean_copy(key, source, folder / str(len(addresses))))
        preview[key] = addresses[source]

    # The prompts' flags have been applied, so the worker must take the prompts literally. It always does so for
    # `sample_prompts`, which has no `literal` key.
    params = request.params
    if "sample_prompts" in params:
        for preview in previews:
            preview.pop("literal", None)
        params["sample_prompts"] = previews
    else:
        samples = [preview | {"literal": True} for preview in previews]
        params["config"]["sample"] = (params["config"].get("sample") or {}) | {"prompts": None, "samples": samples}


def clean_copy(key: str, source: str, folder: Path) -> Path:
    """Copy the picture that a key names into `folder`, without its metadata."""
    path = _local_file(key, source)
    try:
        content = clean_picture(path)
    except images.ERRORS:
        raise JobError(
            "invalid_request", f"{key} is set to {source}, which is not an image that can be read. Replace the file."
        ) from None
    atomic_write(folder / path.name, content)
    return folder / path.name


def _local_file(key: str, source: str) -> Path:
    """Return the file on this computer that a key names."""
    path = absolute_path(source)
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        raise JobError(
            "invalid_request", f"{key} is set to {source}, which is not a file on this computer. Correct the path."
        )
    return path


def refuse_local_weights(model_config: ModelConfig) -> None:
    """Raise for base weights that only this computer has."""
    _, qtype_adapter = split_qtype(model_config.qtype or "")
    sources = [
        model_config.name_or_path,
        model_config.low_noise_name_or_path,
        model_config.extras_name_or_path,
        model_config.distilled_name_or_path,
        model_config.assistant_lora_path,
        *model_config.model_paths.values(),
        qtype_adapter,
    ]
    for source in sources:
        if not source or is_worker_path(source):
            continue
        is_file = is_single_file(source) and local_file(source) is not None
        if is_file or source.startswith(("/", "~", ".")) or Path(source).drive or os.path.lexists(source):
            raise JobError(
                "invalid_request",
                f"The weights {source} are on this computer, where a worker cannot read them. Upload them to Hugging "
                "Face and give their owner/repo. For a single file, give owner/repo/file or its download link. Or put "
                "them on a network volume and give their path under /runpod-volume.",
            )
