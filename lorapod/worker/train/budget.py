"""A job's first look at its store: whose the name is, what is left to spend, and whether it can be written."""

import asyncio
import math
from pathlib import Path

from lorapod.config.schema import ProcessConfig
from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import JobError
from lorapod.formats import events
from lorapod.formats.output_folder import checkpoints_among
from lorapod.formats.records import StoredResult
from lorapod.hardware import nvml
from lorapod.report.push_to_hub import push_location, try_push
from lorapod.run_state import fingerprint
from lorapod.runpod_api.price import NoPriceError, find_price
from lorapod.stores.base import StoreLocation
from lorapod.worker.train.lease import BEAT_SECONDS
from lorapod.worker.train.session import Attempt


async def read_store(attempt: Attempt) -> StoredResult | None:
    """Writes nothing. Returns the job's result if it has finished its steps already."""
    job, ledger, settings = attempt.job, attempt.ledger, attempt.context.settings
    attempt.record.add(events.Phase(name="store"))
    await _find_price(attempt)
    _limit_cost(attempt, spent=0)
    await ledger.read()
    ledger.require_same(fingerprint.of_settings(job.model, job.process, own_trainer=settings.own_trainer))
    saves = attempt.outputs.saves_among(ledger.keys)
    if saves and not (attempt.in_place or ledger.owner or checkpoints_among(ledger.keys)):
        raise JobError("conflict", f"{ledger.store.location} holds the LoRAs of an unknown job: choose another name.")
    finished = ledger.finished if ledger.guarded and ledger.owner is not None else None
    if finished is None or fingerprint.differences(finished.fingerprint, ledger.own.fingerprint):
        return None
    return finished if finished.steps_done >= job.process.train.steps or _would_stop(job.process, finished) else None


def _would_stop(process: ProcessConfig, finished: StoredResult) -> bool:
    """A job that stopped early goes on only with more patience."""
    now, then = process.validation, finished.validation
    return bool(finished.stop_reason == "early_stop" and now and then and 0 < now.patience <= then.patience)


def has_reached_cap(attempt: Attempt) -> bool:
    reached = [other.max_cost_usd or 0 for other in attempt.ledger.others if other.ended == "cost_cap"]
    return (attempt.job.params.max_cost_usd or math.inf) <= max(reached, default=0)


async def begin_writing(attempt: Attempt) -> None:
    job, ledger, record, settings = attempt.job, attempt.ledger, attempt.record, attempt.context.settings
    ledger.own.max_cost_usd = job.params.max_cost_usd
    if has_reached_cap(attempt):
        record.warn("The job has reached this max_cost_usd: send it with a higher one to go on.")
        attempt.deadline.halt("cost_cap")
        raise StoppedError
    budget = _limit_cost(attempt, spent=ledger.spent_before()[1])
    ledger.on_read = lambda: _limit_cost(attempt, spent=ledger.spent_before()[1])
    if attempt.deadline.is_overdue():
        raise StoppedError
    if ledger.store.place.kind != "hf":  # a lost attempt is charged a whole interval, which a small cap would feel
        ledger.own.beat_seconds = min(BEAT_SECONDS, max(1, budget / 20))
    if attempt.store is None:
        attempt.outputs.require_writable()
    record.warn(*await ledger.begin())
    if place := push_location(job.process.save):
        record.warn(*await try_push(settings, place))
    ledger.store.patience = settings.retry_seconds
    if not attempt.in_place:
        ledger.store.on_outage = lambda cause: record.warn(f"The store failed at times ({cause}); the job went on.")
    if attempt.context.deployed and attempt.store and _is_on_own_disk(attempt.store):
        record.warn(f"The store {attempt.store} is on the worker's own disk: put it on a network volume.")


def _is_on_own_disk(store: StoreLocation) -> bool:
    return store.kind == "folder" and Path(store.root).stat().st_dev == Path("/").stat().st_dev


async def _find_price(attempt: Attempt) -> None:
    attempt.record.gpu = card.name if (card := nvml.working_gpu()) else None
    capped, told = attempt.job.params.max_cost_usd is not None, attempt.job.params.usd_per_hour
    try:
        price = await asyncio.to_thread(find_price, attempt.context.settings, 3 if capped and not told else 1, told)
    except NoPriceError as error:
        if capped:
            raise JobError(
                "invalid_request",
                f"params.max_cost_usd cannot be kept, as this worker's price is unknown ({error}): set the worker's "
                "LORAPOD_USD_PER_HOUR, pass params.usd_per_hour, or use max_seconds.",
            ) from None
    else:
        attempt.record.price, attempt.ledger.own.usd_per_hour = price, price.usd_per_hour


def _limit_cost(attempt: Attempt, spent: float) -> float:
    """Returns the seconds that the rest of the cap buys."""
    cap, rate = attempt.job.params.max_cost_usd, attempt.ledger.own.usd_per_hour
    seconds = (cap - spent) / rate * 3600 if cap and rate else math.inf
    attempt.deadline.limit(seconds, "cost_cap")
    return seconds
