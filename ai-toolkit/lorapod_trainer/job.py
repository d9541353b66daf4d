"""One process of a job file, checked, with its dataset scanned. Needs no torch."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lorapod.config.checks import check_fit, model_of
from lorapod.config.samples import PreviewRequest, previews_of
from lorapod.config.schema import JobFile, ProcessConfig
from lorapod.config.supported_keys import check_support
from lorapod.core.settings import Settings
from lorapod.data.items import ScannedDataset, load_items
from lorapod.data.scan import scan_datasets
from lorapod.formats.lora_file import pretrained_files
from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.plan import Plan
from lorapod.hardware.device import choose_device
from lorapod.hardware.machine import this_machine
from lorapod.models import RECOVERY, Model
from lorapod.planning.job_plan import fit_job, workload_of
from lorapod.planning.planner import PlanResult
from lorapod.planning.precompile import without_precompile
from lorapod.run_state.fingerprint import seed_of
from lorapod.weights.download_task import local_paths
from lorapod.weights.resolve import Part, parts_of, recovery_part
from lorapod.weights.verify import check_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainerJob:
    model: Model
    process: ProcessConfig
    meta: Mapping[str, Any]
    outputs: OutputFolder
    datasets: list[ScannedDataset]
    previews: list[PreviewRequest]
    device: str
    seed: int
    most_pixels: int
    weights: Mapping[str, Path] = field(default_factory=dict)  # once they have been obtained
    precompile_folder: Path | None = None  # of the process that compiles ahead


def resolve_job(settings: Settings, file: JobFile, process: ProcessConfig) -> TrainerJob:
    warnings = check_support(process, strict=False)
    model = model_of(process)
    warnings += check_fit(model, process)
    previews = previews_of(model, process)
    datasets = _datasets(settings, model, process)
    device, on_cpu = choose_device(model, process)
    outputs = OutputFolder.of(file.name, process)
    outputs.require_writable()
    if not outputs.checkpoints():
        outputs.require_unfinished(outputs.keys(), outputs.folder)
    pretrained_files(model, process)  # raises if one is missing
    # Only logged: a worker has made the same checks, and has these for its result already.
    for warning in (*warnings, *(w for dataset in datasets for w in dataset.warnings), *on_cpu):
        log.warning("%s", warning)
    return TrainerJob(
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


def obtain_weights(settings: Settings, job: TrainerJob) -> TrainerJob:
    paths = _obtain(settings, parts_of(settings, job.model, job.process.model))
    for warning in check_weights(job.model, job.process.model, paths):
        log.warning("%s", warning)
    return replace(job, weights=paths)


def plan_job(settings: Settings, job: TrainerJob) -> PlanResult:
    workload = workload_of(job.model, job.process, job.datasets, job.weights, job.outputs.checkpoints())
    return fit_job(settings, workload, without_precompile(this_machine(job.device), job.precompile_folder))


def with_recovery(settings: Settings, job: TrainerJob, plan: Plan) -> TrainerJob:
    """With the plan's recovery adapter among its weights."""
    if not plan.recovery_adapter or RECOVERY in job.weights:
        return job
    source = job.process.model.model_paths.get(RECOVERY, plan.recovery_adapter)
    return replace(job, weights={**job.weights, **_obtain(settings, [recovery_part(settings, source)])})


def _obtain(settings: Settings, parts: list[Part]) -> dict[str, Path]:
    if (paths := local_paths(parts)) is None:
        from lorapod.weights.download import download_missing

        paths = download_missing(settings, parts)
    return paths


def _datasets(settings: Settings, model: Model, process: ProcessConfig) -> list[ScannedDataset]:
    if not all(dataset.manifest for dataset in process.datasets):
        return scan_datasets(settings, model, process)
    return [
        ScannedDataset(
            settings=dataset, items=load_items(Path(dataset.manifest or "").read_bytes()), skipped=[], warnings=[]
        )
        for dataset in process.datasets
    ]
