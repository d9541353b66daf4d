"""The `plan` action: the plan that `train` would make, and a quote. Nothing is trained, and no weights are fetched."""

import asyncio
import contextlib
from typing import Any

from lorapod import shelf
from lorapod.context import Context
from lorapod.device import choose_device
from lorapod.errors import JobError
from lorapod.job.inspect import read_dataset
from lorapod.job.planning import fit_with_shelf, weights_at_hand
from lorapod.job.prepare import Checked, Prepared, check_request, job_name
from lorapod.jobfile.previews import PROMPTS, preview_size
from lorapod.jobfile.schema import Process
from lorapod.notices import Notice, NoticeKind
from lorapod.planning import quote
from lorapod.planning.cards import LIST_PRICES, named_card
from lorapod.planning.fitting import workload_of
from lorapod.planning.machine import Machine, named_machine, this_machine
from lorapod.planning.peer import peer_values
from lorapod.planning.start import download_seconds
from lorapod.price import NoPriceError, catalog_price, find_price
from lorapod.request import Request
from lorapod.settings import Settings
from lorapod.weights.parts import is_stock

USUAL_DATASET = "20 square pictures or clips at each resolution"


async def plan(request: Request, context: Context) -> dict[str, Any]:
    model, params, settings = request.known_model(), request.params, context.settings
    job = check_request(settings, model, params, job_name(model, params, context.job_id), context.redactor)
    machine, warnings = _machine(job), []
    default_folder = settings.workspace / "dataset"
    folders = [dataset.folder_path for dataset in job.process.datasets]
    if params.dataset_files is not None or folders != [str(default_folder)] or default_folder.exists():
        job = await read_dataset(job, context)
    else:
        warnings.append(f"There is no dataset, so this is for {USUAL_DATASET}.")
    price = await asyncio.to_thread(_price, settings, machine, is_named=params.gpu is not None)
    return await quote_job(settings, job, machine, price, warnings)


async def quote_job(
    settings: Settings,
    job: Checked,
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
    weights = await asyncio.to_thread(weights_at_hand, settings, job)
    if "transformer" not in weights and not is_stock(model, job.process.model):
        warnings.append(f"model_path is not on this worker, so this is for weights of {model.key}'s own size.")
    process, datasets = (
        (job.process, job.datasets) if isinstance(job, Prepared) else (_with_previews(job.process), None)
    )
    limit = params.max_seconds or settings.max_seconds
    workload = workload_of(model, process.model_copy(update={"seconds_left": limit}), datasets, weights, {})
    fit = await fit_with_shelf(settings, workload, machine)
    shown = fit.plan.model_dump()
    if not settings.own_trainer:
        shown = {"device": fit.plan.device, "dtype": fit.plan.dtype, **peer_values(workload, machine)}
        warnings.append("The quote is for our own trainer, not for the one in AI_TOOLKIT_DIR.")

    await shelf.fetch(settings, timings := shelf.timings_file(settings, workload, fit.plan))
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


def _machine(job: Checked) -> Machine:
    if job.params.gpu is not None:
        return named_machine(named_card(job.params.gpu), job.params.gpu_count or 1)
    if job.params.gpu_count is not None:
        raise JobError("invalid_request", "params.gpu_count counts the cards that params.gpu names: set that too.")
    try:
        return this_machine(choose_device(job.model, job.process)[0])
    except JobError as error:
        raise JobError(
            error.code, f'{error} To plan for a card that is not here, set params.gpu (--gpu), such as "H100".'
        ) from None


def _with_previews(process: Process) -> Process:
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


def _price(settings: Settings, machine: Machine, *, is_named: bool) -> tuple[float | None, str | None]:
    with contextlib.suppress(NoPriceError):
        price = catalog_price(settings, machine.card.name, machine.cards, 1) if is_named else find_price(settings, 1)
        return price.usd_per_hour, price.source
    listed = machine.card.usd_per_second
    return (round(listed * 3600 * machine.cards, 4), LIST_PRICES) if listed else (None, None)
