"""The plan that `train` would make for a job, with a quote of its time and cost."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorapod.bootstrap import trainer
from lorapod.config.checks import is_stock
from lorapod.config.schema import ModelConfig, ProcessConfig, SampleItem
from lorapod.config.scoring import score_model
from lorapod.core.advice import param_name
from lorapod.core.notices import Notice, NoticeKind
from lorapod.core.settings import Settings
from lorapod.core.units import format_usd
from lorapod.data.default_samples import PROMPTS, drift_preview, preview_size
from lorapod.data.items import is_scorable
from lorapod.formats.model_file import ModelFile
from lorapod.hardware.machine import Machine
from lorapod.models import Model
from lorapod.planning import quote, shared_cache
from lorapod.planning.job_plan import workload_of
from lorapod.planning.scoring import scoring_seconds
from lorapod.planning.start import INSTALL_SECONDS, SETUP_SECONDS, download_seconds
from lorapod.planning.upstream import upstream_settings
from lorapod.planning.workload import Workload
from lorapod.preflight.plan import (
    local_weights,
    plan_for_elsewhere,
    plan_with_shared_cache,
    remote_files,
    with_file_sizes,
)
from lorapod.preflight.validate import CheckedJob, PreparedJob

USUAL_DATASET = "20 square pictures or clips at each resolution"
GPU_BOUND_PARTS = ("training", "previews")


async def quote_job(
    settings: Settings,
    job: CheckedJob,
    machine: Machine,
    price: tuple[float | None, str | None],
    warnings: list[str],
    *,
    runs_elsewhere: bool = False,
    install_seconds: float | None = None,
    files: Mapping[str, ModelFile] | None = None,
) -> dict[str, Any]:
    """Return the result of the `plan` action. `price` is in dollars an hour, with its source.

    Unless the job is a PreparedJob, the usual dataset is assumed. A job that `runs_elsewhere` is assumed to download
    the stock weights, even if this computer has them.

    `install_seconds` is the time of the trainer's install, if that is still to come. By default it is counted only for
    a job on this machine, and only if the trainer is missing here.

    `files` is the result of `remote_files`, if the caller has read it already.
    """
    model = job.model
    usd_per_hour, price_source = price
    warnings = [*job.warnings, *warnings]
    weights: dict[str, Path] = {}
    if not (runs_elsewhere and _has_missing_folder(job.process.model)):
        weights = await asyncio.to_thread(local_weights, settings, job)
    if files is None:
        cached = not runs_elsewhere and "transformer" in weights  # its link may have expired since
        files, unchecked = ({}, []) if cached else await asyncio.to_thread(remote_files, settings, job)
        warnings += unchecked
    uses_stock_weights = is_stock(model, job.process.model)
    if "transformer" not in {*weights, *files} and not uses_stock_weights:
        warnings.append(
            f"The weights in {param_name('model_path')} are not on this machine, so the quote assumes the size of "
            f"{model.title}'s own."
        )

    max_seconds = job.params.max_seconds or settings.max_seconds
    is_scored = _is_scored(settings, job)
    workload = _workload(job, weights, max_seconds, is_scored=is_scored)
    if "transformer" in files:
        workload = replace(workload, architecture=model.spec.architecture(files["transformer"].config(model)))
    if runs_elsewhere and not settings.store:  # There is no shared cache to fetch.
        fit = await asyncio.to_thread(plan_for_elsewhere, workload, machine)
    else:
        fit = await plan_with_shared_cache(settings, workload, machine)
    if settings.uses_builtin_trainer:
        plan = fit.plan.model_dump()
    else:
        plan = {"device": fit.plan.device, "dtype": fit.plan.dtype, **upstream_settings(workload, machine)}
        warnings.append("The quote is for lorapod's trainer, not for the one in AI_TOOLKIT_DIR.")

    timings_file = shared_cache.timings_file(settings, workload, fit.plan)
    await shared_cache.fetch(settings, timings_file)
    downloaded = {} if runs_elsewhere and (uses_stock_weights or files) else weights
    if install_seconds is None:
        installs_here = not runs_elsewhere and settings.uses_builtin_trainer and not trainer.is_installed()
        install_seconds = INSTALL_SECONDS if installs_here else 0
    downloading = download_seconds(
        with_file_sizes(model, files), downloaded, with_distilled=workload.previews_on_distilled
    )
    estimate = quote.estimate(fit.workload, machine, fit.plan, downloading, install_seconds)
    if is_scored:
        estimate["previews"] += scoring_seconds(fit.workload, machine)
    if runs_elsewhere and install_seconds:
        estimate["installing"] += SETUP_SECONDS
    quoted = quote.quote(estimate, timings_file)
    parts = dict(quoted.parts)
    if not (machine.gpu.is_listed or quoted.measured_jobs):
        for part in GPU_BOUND_PARTS:
            parts[part] *= machine.gpu.teraflops / machine.gpu.surest_teraflops
        warnings.append(
            f"lorapod has no figures for the {machine.gpu.name}, so the quote assumes a very slow GPU. The job may "
            "take much less time."
        )
    seconds = sum(parts.values())
    usd = None if usd_per_hour is None else round(usd_per_hour * seconds / 3600, 4)

    warnings += fit.warnings
    warnings += _limit_warnings(seconds, max_seconds, usd, job.params.max_cost_usd)
    return {
        "plan": plan,
        "quote": {
            "seconds": round(seconds, 1),
            "usd": usd,
            "basis": "measurement" if quoted.measured_jobs else "arithmetic",
            "measured_jobs": quoted.measured_jobs,
            "parts": {part: round(value, 1) for part, value in parts.items()},
            "usd_per_hour": usd_per_hour,
            "price_source": price_source,
        },
        "warnings": warnings,
    }


def _has_missing_folder(base: ModelConfig) -> bool:
    """Tell whether the weights are at a path that this machine lacks, such as one on a worker's network volume."""
    sources = (base.name_or_path, base.low_noise_name_or_path, base.extras_name_or_path)
    return any(source and source.startswith("/") and not os.path.lexists(source) for source in sources)


def _is_scored(settings: Settings, job: CheckedJob) -> bool:
    if score_model(settings, job.process) is None:
        return False
    if isinstance(job, PreparedJob):
        return is_scorable(job.datasets)
    has_edits_or_clips = any(dataset.control_folders or dataset.num_frames > 1 for dataset in job.process.datasets)
    return not (job.model.needs_controls or has_edits_or_clips)


def _workload(job: CheckedJob, weights: Mapping[str, Path], max_seconds: float | None, *, is_scored: bool) -> Workload:
    if isinstance(job, PreparedJob):
        process = job.process
        datasets = job.datasets
    else:
        process = _with_usual_previews(job.model, job.process, is_scored=is_scored)
        datasets = None
    process = process.model_copy(update={"seconds_left": max_seconds})
    return workload_of(job.model, process, datasets, weights, {})


def _with_usual_previews(model: Model, process: ProcessConfig, *, is_scored: bool) -> ProcessConfig:
    """Give a job that sets no previews stand-ins for those that `train` would take from its dataset."""
    sample = process.sample
    if sample.samples is not None or sample.prompts:
        return process
    items = [SampleItem(prompt="a picture", subject=True)] * PROMPTS
    if is_scored:
        items.append(SampleItem(**drift_preview(model, process)))
    usual = {
        "samples": items,
        "num_frames": max(dataset.num_frames for dataset in process.datasets),
        **preview_size(process, sample.width / sample.height),
    }
    return process.model_copy(update={"sample": sample.model_copy(update=usual)})


def _limit_warnings(seconds: float, max_seconds: float | None, usd: float | None, max_usd: float | None) -> list[str]:
    warnings: list[str] = []
    if max_seconds and seconds > max_seconds:
        text = (
            f"The quote is above {param_name('max_seconds')} ({max_seconds:g}), so the job will probably save and stop "
            "before it finishes. Send the job again to resume it."
        )
        warnings.append(Notice(NoticeKind.ABOVE_MAX_SECONDS, text))
    if usd and max_usd and usd > max_usd:
        cap = param_name("max_cost_usd")
        fix = f"Raise {cap}, or lower {param_name('steps')}."
        warnings.append(f"The quote is above {cap} ({format_usd(max_usd)}). {fix}")
    return warnings
