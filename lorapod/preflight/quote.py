"""The plan that `train` would make for a job, with a quote of its time and cost."""

import asyncio
from typing import Any

from lorapod.config.checks import is_stock
from lorapod.config.schema import ProcessConfig
from lorapod.core.notices import Notice, NoticeKind
from lorapod.core.settings import Settings
from lorapod.data.default_samples import PROMPTS, preview_size
from lorapod.hardware.machine import Machine
from lorapod.planning import quote, shared_cache
from lorapod.planning.job_plan import workload_of
from lorapod.planning.start import download_seconds
from lorapod.planning.upstream import peer_values
from lorapod.preflight.plan import local_weights, plan_with_shared_cache
from lorapod.preflight.validate import CheckedJob, PreparedJob

USUAL_DATASET = "20 square pictures or clips at each resolution"


async def quote_job(
    settings: Settings,
    job: CheckedJob,
    machine: Machine,
    price: tuple[float | None, str | None],
    warnings: list[str],
    *,
    runs_elsewhere: bool = False,
) -> dict[str, Any]:
    """`price` is in dollars an hour, with its source. Unless the job is Prepared, a usual dataset is assumed.

    A job that `runs_elsewhere` is taken to download stock weights, even if this computer has them.
    """
    model, params, (rate, source), warnings = job.model, job.params, price, list(warnings)
    weights = await asyncio.to_thread(local_weights, settings, job)
    if "transformer" not in weights and not is_stock(model, job.process.model):
        warnings.append(f"model_path is not on this worker, so this is for weights of {model.key}'s own size.")
    process, datasets = (
        (job.process, job.datasets) if isinstance(job, PreparedJob) else (_with_previews(job.process), None)
    )
    limit = params.max_seconds or settings.max_seconds
    workload = workload_of(model, process.model_copy(update={"seconds_left": limit}), datasets, weights, {})
    fit = await plan_with_shared_cache(settings, workload, machine)
    shown = fit.plan.model_dump()
    if not settings.own_trainer:
        shown = {"device": fit.plan.device, "dtype": fit.plan.dtype, **peer_values(workload, machine)}
        warnings.append("The quote is for our own trainer, not for the one in AI_TOOLKIT_DIR.")

    await shared_cache.fetch(settings, timings := shared_cache.timings_file(settings, workload, fit.plan))
    at_hand = () if runs_elsewhere and is_stock(model, job.process.model) else weights
    downloading = download_seconds(model, at_hand)
    quoted = quote.quote(quote.estimate(fit.workload, machine, fit.plan, downloading), timings)
    seconds = sum(quoted.parts.values())
    usd = None if rate is None else round(rate * seconds / 3600, 4)
    caps: list[str] = []
    if limit and seconds > limit:
        text = f"The quote is above max_seconds ({limit:g}): the job will save, and must be sent again to resume."
        caps.append(Notice(NoticeKind.ABOVE_MAX_SECONDS, text))
    if usd and params.max_cost_usd and usd > params.max_cost_usd:
        caps.append(f"The quote is above max_cost_usd ({params.max_cost_usd:g}): raise that, or lower steps.")
    return {
        "plan": shown,
        "quote": {
            "seconds": round(seconds, 1),
            "usd": usd,
            "basis": "measurement" if quoted.measured_jobs else "arithmetic",
            "measured_jobs": quoted.measured_jobs,
            "parts": {part: round(value, 1) for part, value in quoted.parts.items()},
            "usd_per_hour": rate,
            "price_source": source,
        },
        "warnings": [*job.warnings, *warnings, *fit.warnings, *caps],
    }


def _with_previews(process: ProcessConfig) -> ProcessConfig:
    """The default ones, which `train` takes from the dataset."""
    sample = process.sample
    if sample.samples is not None or sample.prompts:
        return process
    frames = max(dataset.num_frames for dataset in process.datasets)
    usual = {
        "prompts": ["a picture"] * PROMPTS,
        "num_frames": frames,
        **preview_size(process, sample.width / sample.height),
    }
    return process.model_copy(update={"sample": sample.model_copy(update=usual)})
