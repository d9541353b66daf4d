"""One process block of a job file, checked, and with its datasets scanned. This module needs no torch."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lorapod.config.checks import check_fit, model_of
from lorapod.config.distilled import previewed_distilled, with_previews_on
from lorapod.config.samples import PreviewRequest, previews_of
from lorapod.config.schema import JobFile, ProcessConfig
from lorapod.config.scoring import no_scores_warning
from lorapod.config.supported_keys import check_support
from lorapod.core.errors import JobError
from lorapod.core.redact import hf_token
from lorapod.core.settings import Settings
from lorapod.data.items import ScannedDataset, load_items
from lorapod.data.scan import scan_datasets
from lorapod.formats.lora_check import check_lora
from lorapod.formats.lora_file import header_of, pretrained_files
from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.plan import Plan
from lorapod.formats.starting_network import network_values
from lorapod.hardware.device import choose_device
from lorapod.hardware.machine import this_machine
from lorapod.models import RECOVERY, Model
from lorapod.planning.job_plan import plan_workload, workload_of
from lorapod.planning.planner import PlanResult
from lorapod.planning.precompile import without_precompile
from lorapod.run_state.fingerprint import seed_of
from lorapod.weights.distilled import check_distilled, fallback_warning
from lorapod.weights.download_task import local_paths, settled_paths
from lorapod.weights.resolve import Part, distilled_part, parts_of, recovery_part, score_model_part
from lorapod.weights.score_model import needed_score_model
from lorapod.weights.verify import (
    check_hub_configs,
    check_hub_files,
    check_local_configs,
    check_weights,
    fits_local_files,
)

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
    max_pixels: int  # of an image that is decoded
    weights: Mapping[str, Path] = field(default_factory=dict)  # by component; `obtain_weights` fills it
    score_model: str | None = None  # the repo or folder of the image encoder, if the previews are scored
    precompile_folder: Path | None = None  # shared with the processes that compile ahead


def resolve_job(settings: Settings, file: JobFile, process: ProcessConfig) -> TrainerJob:
    """Check a process block, scan its datasets and choose its device. Nothing is downloaded."""
    check_support(process, strict=False)
    model = model_of(process, fits_local_files)
    process = _with_starting_network(model, process, resumes=bool(OutputFolder.of(file.name, process).checkpoints()))
    warnings = check_support(process, strict=False)  # some depend on the rank
    warnings += check_fit(model, process)
    check_local_configs(model, process.model)
    previews = previews_of(model, process)
    datasets = _read_datasets(settings, model, process)
    device, device_warnings = choose_device(model, process)
    outputs = OutputFolder.of(file.name, process)
    outputs.require_writable()
    if not outputs.checkpoints():
        outputs.require_unfinished(outputs.keys(), outputs.folder)
    dataset_warnings = [warning for dataset in datasets for warning in dataset.warnings]
    # These are only logged: a worker makes the same checks, and already has the warnings for its result.
    for warning in (*warnings, *dataset_warnings, *device_warnings):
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
        max_pixels=settings.limits.pixels,
        score_model=needed_score_model(settings, model, process, datasets),
    )


def obtain_weights(settings: Settings, job: TrainerJob) -> TrainerJob:
    """Return the job with the paths of its weights. Any that are missing are downloaded."""
    parts = parts_of(settings, job.model, job.process.model)
    if local_paths(parts) is None:
        check_hub_configs(job.model, job.process.model, hf_token())
        check_hub_files(job.model, parts, hf_token())
    paths = _find_or_download(settings, parts)
    for warning in check_weights(job.model, job.process.model, paths):
        log.warning("%s", warning)
    _download_score_model(settings, job)
    return _with_distilled(settings, replace(job, weights=paths))


def plan_job(settings: Settings, job: TrainerJob) -> PlanResult:
    workload = workload_of(job.model, job.process, job.datasets, job.weights, job.outputs.checkpoints())
    return plan_workload(settings, workload, without_precompile(this_machine(job.device), job.precompile_folder))


def with_recovery(settings: Settings, job: TrainerJob, plan: Plan) -> TrainerJob:
    """Return the job with the plan's recovery adapter among its weights, if the plan has one."""
    if not plan.recovery_adapter or RECOVERY in job.weights:
        return job
    source = job.process.model.model_paths.get(RECOVERY, plan.recovery_adapter)
    recovery_paths = _find_or_download(settings, [recovery_part(settings, source)])
    return replace(job, weights={**job.weights, **recovery_paths})


def _with_starting_network(model: Model, process: ProcessConfig, *, resumes: bool) -> ProcessConfig:
    """Check the files that the job starts from, and let them decide the keys of `network` that it leaves out."""
    files = pretrained_files(model, process)
    if not files:
        return process
    loras = [
        check_lora(path.name, header_of(path), model, expert, None, may_resume=resumes)
        for expert, path in files.items()
    ]
    network = process.network
    values = network_values(model, network, network.model_fields_set, loras, network.lora_rank)
    return process.model_copy(update={"network": network.model_copy(update=values)})


def _with_distilled(settings: Settings, job: TrainerJob) -> TrainerJob:
    """Add the distilled transformer if previews need it. If it cannot be had, they use the model that is trained."""
    if not (job.previews and previewed_distilled(job.model, job.process)):
        return job
    try:
        parts = [distilled_part(settings, job.model, job.process.model)]
        check_hub_files(job.model, parts, hf_token())
        paths = {**job.weights, **_find_or_download(settings, parts)}
        check_distilled(job.model, paths)
    except JobError as error:
        log.warning("%s", fallback_warning(error))
        process = with_previews_on(job.process, distilled=False)
        return replace(job, process=process, previews=previews_of(job.model, process))
    return replace(job, weights=paths)


def _download_score_model(settings: Settings, job: TrainerJob) -> None:
    """Download the image encoder if it can be had. Under a worker, the worker does that while the job trains."""
    is_workers_job = bool(job.process.fingerprint)
    if is_workers_job or not job.score_model:
        return
    try:
        _find_or_download(settings, [score_model_part(settings, job.score_model)])
    except (JobError, OSError) as error:
        log.warning("%s", no_scores_warning(error))


def _find_or_download(settings: Settings, parts: list[Part]) -> dict[str, Path]:
    paths = settled_paths(parts)
    if paths is None:
        from lorapod.weights.download import download_missing

        paths = download_missing(settings, parts)
    return paths


def _read_datasets(settings: Settings, model: Model, process: ProcessConfig) -> list[ScannedDataset]:
    """Scan the datasets, unless a worker has already listed the items of each in a manifest."""
    if not all(dataset.manifest for dataset in process.datasets):
        return scan_datasets(settings, model, process)
    return [
        ScannedDataset(
            settings=dataset, items=load_items(Path(dataset.manifest or "").read_bytes()), skipped=[], warnings=[]
        )
        for dataset in process.datasets
    ]
