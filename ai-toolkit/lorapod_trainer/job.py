"""One process of a job file, checked, with its dataset scanned. Needs no torch."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.data.items import ScannedDataset, load_items
from lorapod.data.scan import scan_datasets
from lorapod.device import choose_device
from lorapod.fingerprint import seed_of
from lorapod.jobfile.checks import check_fit, model_of
from lorapod.jobfile.prompts import Preview, previews_of
from lorapod.jobfile.schema import JobFile, Process
from lorapod.jobfile.support import check_support
from lorapod.lorafile import pretrained_files
from lorapod.models import Model
from lorapod.outputs import Outputs
from lorapod.settings import Settings
from lorapod.weights.child import local_paths
from lorapod.weights.fit import check_weights
from lorapod.weights.parts import parts_of

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Job:
    model: Model
    process: Process
    meta: Mapping[str, Any]
    outputs: Outputs
    datasets: list[ScannedDataset]
    previews: list[Preview]
    device: str
    seed: int
    most_pixels: int


def resolve_job(settings: Settings, file: JobFile, process: Process) -> Job:
    warnings = check_support(process, strict=False)
    model = model_of(process)
    warnings += check_fit(model, process)
    previews = previews_of(model, process)
    datasets = _datasets(settings, model, process)
    device, on_cpu = choose_device(model, process)
    outputs = Outputs.of(file.name, process)
    outputs.require_writable()
    if not outputs.checkpoints():
        outputs.require_unfinished(outputs.keys(), outputs.folder)
    pretrained_files(model, process)  # raises if one is missing
    # Only logged: a worker has made the same checks, and has these for its result already.
    for warning in (*warnings, *(w for dataset in datasets for w in dataset.warnings), *on_cpu):
        log.warning("%s", warning)
    return Job(
        model=model,
        process=process,
        meta=file.meta,
        outputs=outputs,
        datasets=datasets,
        previews=previews,
        device=device,
        seed=seed_of(process),
        most_pixels=settings.limits.pixels,
    )


def obtain_weights(settings: Settings, job: Job) -> dict[str, Path]:
    parts = parts_of(settings, job.model, job.process.model)
    if (paths := local_paths(parts)) is None:
        from lorapod.weights.download import download_missing

        paths = download_missing(settings, parts)
    for warning in check_weights(job.model, job.process.model, paths):
        log.warning("%s", warning)
    return paths


def _datasets(settings: Settings, model: Model, process: Process) -> list[ScannedDataset]:
    if not all(dataset.manifest for dataset in process.datasets):
        return scan_datasets(settings, model, process)
    return [
        ScannedDataset(
            settings=dataset, items=load_items(Path(dataset.manifest or "").read_bytes()), skipped=[], warnings=[]
        )
        for dataset in process.datasets
    ]
