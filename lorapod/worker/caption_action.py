"""The `caption` action. It returns the captions, and writes to neither the dataset nor the store."""

import asyncio
import contextlib
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from lorapod.bootstrap import trainer
from lorapod.config.request import Request
from lorapod.core.cancellation import StoppedError, run_uninterrupted
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.core.urls import is_stored
from lorapod.data.captions.auto_captions import caption_prefixes, wordings_by_item
from lorapod.data.items import Item, ScannedDataset
from lorapod.formats.generated_folder import SHARED_NAME
from lorapod.preflight.captions import caption_device, check_caption_request, refuse_pairs, refuse_too_many
from lorapod.preflight.dataset import fetch_and_scan, sources_of
from lorapod.preflight.stored_inputs import with_stored_inputs
from lorapod.preflight.validate import CheckedJob
from lorapod.run_state import scratch
from lorapod.runpod_api.price import NoPriceError
from lorapod.stores.url import choose_store
from lorapod.worker.captioner import caption_items
from lorapod.worker.context import Context
from lorapod.worker.train.budget import cap_without_price
from lorapod.worker.train.result import MAX_WARNINGS


@dataclass
class _Outcome:
    """What is known so far. A result can be made from this wherever the request is stopped."""

    datasets: list[ScannedDataset] = field(default_factory=list)
    captions: dict[Item, str] = field(default_factory=dict)
    total: int | None = None


async def caption(request: Request, context: Context) -> Result:
    """Caption a dataset. A limit or a signal ends it early, with the captions that are done."""
    return await run_uninterrupted(_caption(request, context), on_cancel=context.stop.set)


async def _caption(request: Request, context: Context) -> Result:
    job = check_caption_request(context.settings, request, context.redactor)
    deadline = context.deadline
    await _apply_limits(job, context)
    outcome = _Outcome()
    with contextlib.ExitStack() as cleanup, contextlib.suppress(StoppedError):
        watching = asyncio.create_task(deadline.watch(context.stop, lambda: False, lambda: 0))
        cleanup.callback(watching.cancel)
        folder = cleanup.enter_context(scratch.job_folder(context.settings, job.name, [], keep=False))
        async with deadline.cancel_on_stop():
            await _run_stages(job, folder / "dataset", dataclasses.replace(context, stop=deadline.stop), outcome)

    captions: dict[str, str] = {}
    for dataset, prefix in zip(outcome.datasets, caption_prefixes(outcome.datasets), strict=True):
        captions |= {prefix + item.name: outcome.captions[item] for item in dataset.items if item in outcome.captions}
    finished = len(outcome.captions) == outcome.total
    return {
        "captions": captions,
        "finished": finished,
        "stop_reason": "completed" if finished else deadline.reason,
        "warnings": [warning for dataset in outcome.datasets for warning in dataset.warnings][:MAX_WARNINGS],
    }


async def _run_stages(job: CheckedJob, folder: Path, context: Context, outcome: _Outcome) -> None:
    settings = context.settings
    context.on_progress({"phase": "dataset", "fraction": 0.0})
    job = await _with_uploads(job, folder / "stored", context)
    _, outcome.datasets = await fetch_and_scan(job, folder, settings, context.stop)
    refuse_pairs(outcome.datasets)
    wordings = wordings_by_item(job.process, outcome.datasets, job.params.caption, job.params.caption_for)
    refuse_too_many(len(wordings))
    outcome.total = len(wordings)
    if not wordings:
        return
    device = caption_device(settings, job)

    async def wait_for_trainer() -> None:
        if not trainer.is_installed():
            context.on_progress({"phase": "installing", "fraction": 0.3})
            await context.installation.wait(settings)
        context.on_progress({"phase": "captioning", "fraction": 0.5})

    await context.warm.unload(context.deadline.seconds_left())  # the download may evict that model's files too
    context.on_progress({"phase": "weights", "fraction": 0.1})
    await caption_items(wordings, device, context, wait_for_trainer, outcome.captions)


async def _apply_limits(job: CheckedJob, context: Context) -> None:
    """Give the deadline the time limit and the cap. Raise if there is a cap but no price."""
    params = job.params
    max_seconds = params.max_seconds or context.settings.max_seconds
    if max_seconds:
        context.deadline.limit(max_seconds, "deadline")
    if not params.max_cost_usd:
        return
    try:
        usd_per_hour = (await context.warm.own_price(context.settings, is_needed=not params.usd_per_hour)).usd_per_hour
    except NoPriceError as error:
        if not params.usd_per_hour:
            raise cap_without_price(error) from None
        usd_per_hour = params.usd_per_hour
    if usd_per_hour:
        context.deadline.limit(params.max_cost_usd / usd_per_hour * 3600, "cost_cap")


async def _with_uploads(job: CheckedJob, folder: Path, context: Context) -> CheckedJob:
    """Download the archives that a client has put in the store, where it also puts the inputs of `generate`."""
    if not any(is_stored(source) for source, _ in sources_of(job.block)):
        return job
    location = choose_store(context.settings, SHARED_NAME, job.params.store, context.s3_config)
    if location is None:
        raise JobError("invalid_request", "The dataset is a store:// file, but there is no store. Set params.store.")
    store = await context.warm.open_store(context.settings, location)
    return await with_stored_inputs(job, store.client(SHARED_NAME, context.redactor, own_disk=False), folder)
