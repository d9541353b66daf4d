"""The first stages of a job: finding its price, reading its store, and starting to record its cost."""

import asyncio
from typing import NoReturn

from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import JobError
from lorapod.hardware import nvml
from lorapod.preflight.validate import CheckedJob
from lorapod.report.push_to_hub import push_location, try_push
from lorapod.runpod_api.price import NoPriceError, Price, find_price
from lorapod.worker.storage.lease import HEARTBEAT_SECONDS
from lorapod.worker.train.session import Session
from lorapod.worker.train.store_care import require_usable_store


async def read_price_and_store(session: Session, job: CheckedJob) -> None:
    """Find this worker's price, and read the job's records from the store. Nothing is written."""
    progress = session.progress
    progress.start_phase("store")
    gpu = nvml.working_gpu()
    progress.gpu_name = gpu.name if gpu else None
    price = await _find_price(session, job)
    if price:
        progress.price = price
        session.lease.attempt.usd_per_hour = price.usd_per_hour
        cap = job.params.max_cost_usd
        # What earlier attempts have spent counts only from `begin_writing`, so that a finished job can be returned.
        if cap and price.usd_per_hour:
            session.deadline.limit(cap / price.usd_per_hour * 3600, "cost_cap")
    await session.lease.read()


def has_reached_cap(session: Session, job: CheckedJob) -> bool:
    """Tell whether an earlier attempt was stopped by a cost cap that was at least as high as this request's."""
    cap = job.params.max_cost_usd
    if not cap:
        return False
    stopped_by_cap = [other for other in session.lease.other_attempts if other.ended == "cost_cap"]
    return any(cap <= (other.max_cost_usd or 0) for other in stopped_by_cap)


def stop_at_cap(session: Session) -> NoReturn:
    session.progress.warn("The job has already reached max_cost_usd. To resume it, send it again with a higher one.")
    session.deadline.halt("cost_cap")
    raise StoppedError


async def begin_writing(session: Session, job: CheckedJob) -> None:
    """Apply the cost cap, and start this attempt's record. Raise if the job could not store its results."""
    lease = session.lease
    progress = session.progress
    affordable_seconds = lease.enforce_cost_cap(job.params.max_cost_usd)
    if session.deadline.is_overdue():
        raise StoppedError
    # A lost attempt is charged a whole heartbeat interval, which must stay a small part of the cap.
    # On the Hub the interval stays as it is, because calls are limited.
    if lease.store.location.kind != "hf":
        lease.attempt.beat_seconds = min(HEARTBEAT_SECONDS, max(1, affordable_seconds / 20))

    if session.store_location is None:
        session.outputs.require_writable()
    await require_usable_store(session, job)
    progress.warn(*await lease.begin())
    hub_repo = push_location(job.process.save)
    if hub_repo:
        progress.warn(*await try_push(session.settings, hub_repo))

    # The store has taken a write, so a failure from here on is an outage, which is worth waiting for.
    lease.store.retry_seconds = session.settings.retry_seconds
    if not session.in_place:
        lease.store.on_outage = lambda cause: progress.warn(f"A call to the store failed ({cause}). The job continued.")


def cap_without_price(error: NoPriceError) -> JobError:
    return JobError(
        "invalid_request",
        f"params.max_cost_usd cannot be enforced, because this worker's price is unknown ({error}). Set the worker's "
        "LORAPOD_USD_PER_HOUR, pass params.usd_per_hour, or use max_seconds instead.",
    )


async def _find_price(session: Session, job: CheckedJob) -> Price | None:
    """Return this worker's price, or None if it is unknown. A job with a cost cap cannot do without it."""
    has_cap = job.params.max_cost_usd is not None
    given_rate = job.params.usd_per_hour
    tries = 3 if has_cap and not given_rate else 1
    try:
        return await asyncio.to_thread(find_price, session.settings, tries, given_rate)
    except NoPriceError as error:
        if has_cap:
            raise cap_without_price(error) from None
        return None
