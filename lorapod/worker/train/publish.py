"""An attempt's last writes: its result or its failure, its log and its report.

No failure of these writes may cost the caller a LoRA that is already in the store.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from lorapod.core.cancellation import StoppedError, run_until_stopped
from lorapod.core.errors import JobError, as_job_error
from lorapod.core.results import Result, error_result, sanitise_result, with_metadata
from lorapod.formats import records
from lorapod.preflight.validate import CheckedJob
from lorapod.report.page import REPORT
from lorapod.report.push_to_hub import push, push_location
from lorapod.stores.base import Files, StoreLocation
from lorapod.worker.storage.lora_list import own_records
from lorapod.worker.train import disk_cleanup, report_files, store_care
from lorapod.worker.train.result import JobOutcome, complete_result, source_digests
from lorapod.worker.train.session import Session

log = logging.getLogger(__name__)
_T = TypeVar("_T")


async def publish_result(session: Session, checked: CheckedJob, outcome: JobOutcome) -> Result:
    """Store the result with its report, push the LoRA if asked, tidy the disk, and return the result for the caller."""
    lease = session.lease
    finished = outcome.result["finished"]
    keys = [entry["file"] for field in ("loras", "last_loras", "samples") for entry in outcome.result[field]]
    save_keys = [lora.key for save in outcome.listed_saves for lora in save.loras]
    links = await _make_links(session, [*keys, *save_keys])
    has_report = await _store_result_and_report(session, checked, outcome)
    if lease.is_deleted or (lease.is_superseded and not finished):
        disk_cleanup.release_outputs(session, checked, outcome.result["steps_done"], replayed_keys=[])
        raise lease.superseded_error()

    hub_repo = push_location(checked.process.save)
    if finished and hub_repo:
        outcome = await _push_in_time(session, hub_repo, outcome)

    if finished:
        await _try_in_time(session, store_care.remove_scratch(session))

    replayed_keys = keys if outcome.result["replayed"] else []
    disk_cleanup.delete_stored_saves(session, checked, keep=keys)
    disk_cleanup.release_outputs(session, checked, outcome.result["steps_done"], replayed_keys)

    result = _with_report(complete_result(session, outcome, links), links, exists=has_report)
    for lora in result["loras"]:
        log.info("LoRA: %s/%s", lease.store.job_url, lora["file"])
    return result


@contextlib.asynccontextmanager
async def publishing_failure(session: Session, checked: CheckedJob) -> AsyncIterator[None]:
    """Record a failure of the block in the store, and raise it. A takeover by another worker is raised instead."""
    try:
        yield
    except Exception as error:
        if session.lease.has_begun:
            await _store_failure(session, checked, as_job_error(error))
        if session.lease.is_superseded:
            raise session.lease.superseded_error() from None
        raise


async def _make_links(session: Session, keys: list[str]) -> dict[str, str]:
    if not keys:
        return {}
    signing = session.lease.store.links([*keys, REPORT])
    links = await _try_in_time(session, signing, warning="The result has no download links")
    return links or {}


async def _store_result_and_report(session: Session, checked: CheckedJob, outcome: JobOutcome) -> bool:
    """Store the result, with a new report unless the stored one is current. Return whether the store has a report."""
    lease = session.lease
    has_current_report = report_files.has_current_report(lease, outcome.result)
    new_files = {}
    if not has_current_report:
        new_files = await report_files.make_report_files(session, outcome)
    elif lease.store.location.kind != "folder":  # for other stores, the report's `path` is on this worker
        download = lease.store.get({REPORT: session.outputs.folder / REPORT})
        await _try_in_time(session, download, warning=f"{REPORT} could not be downloaded from the store")
    if not lease.has_begun:
        return has_current_report

    has_new_report = REPORT in new_files
    result = complete_result(session, outcome, links={})
    result = {"status": "success"} | _with_report(result, links={}, exists=has_current_report or has_new_report)
    is_stored = await _end_attempt(session, checked, result["stop_reason"], result, new_files)
    return has_current_report or (has_new_report and is_stored)


def _with_report(result: Result, links: Mapping[str, str], *, exists: bool) -> Result:
    if not exists:
        return result | {"report": None}
    path = Path(result["loras"][0]["path"]).with_name(REPORT)
    report = {"file": REPORT, "path": str(path)}
    if REPORT in links:
        report["url"] = links[REPORT]
    return result | {"report": report}


async def _push_in_time(session: Session, hub_repo: StoreLocation, outcome: JobOutcome) -> JobOutcome:
    """Push the LoRA to its Hub repo, and return the outcome with `pushed_to`. If time runs out, only warn."""

    async def push_lora() -> list[str]:
        summary = await asyncio.to_thread(report_files.summarise, session, outcome)
        return await push(session.settings, hub_repo, session.outputs, session.lease.store.job_url, summary)

    try:
        warnings = await run_until_stopped(session.deadline.has_passed, push_lora())
    except StoppedError:
        session.progress.warn(f"There was no time to push the LoRA to {hub_repo}. Send the job again to push it.")
        return outcome
    session.progress.warn(*warnings)
    return replace(outcome, result=outcome.result | {"pushed_to": str(hub_repo)})


async def _store_failure(session: Session, checked: CheckedJob, error: JobError) -> None:
    lease = session.lease
    stored_step = lease.attempt.save.step if lease.attempt.save else 0
    disk_cleanup.release_outputs(session, checked, stored_step, replayed_keys=[])
    if error.code == "store":
        lease.store.retry_seconds = 0  # the store has had its time to recover

    is_another_jobs_folder = error.code == "conflict" and not lease.is_superseded
    is_early_mistake_without_store = session.store_location is None and not lease.has_claimed
    if is_another_jobs_folder or is_early_mistake_without_store:
        await _try_in_time(session, lease.withdraw())  # leave nothing behind
        return
    session.log.add(f"Error: {error}")
    await _end_attempt(session, checked, error.code, error_result(error) | {"job_name": checked.name}, {})


async def _end_attempt(session: Session, checked: CheckedJob, ending: str, result: Result, files: Files) -> bool:
    """Write the result with `files`, and close the attempt's record. Return whether the result was written."""
    lease = session.lease
    is_written = None
    if not lease.is_superseded:
        writing = _write_result(session, checked, result, files)
        is_written = await _try_in_time(session, writing, warning=f"{records.RESULT_KEY} is not in the store")
    await _try_in_time(session, lease.end(ending), warning="This attempt's final cost was not recorded in the store")
    if lease.has_claimed and not lease.is_superseded and lease.store.interrupted:
        await _try_in_time(session, lease.store.tidy())
    return bool(is_written)


async def _write_result(session: Session, checked: CheckedJob, result: Result, files: Files) -> bool:
    """Write the result, the log and `files`. Return False, having written nothing, if another attempt owns the name."""
    lease = session.lease
    if not lease.has_claimed:
        await lease.read()
        if lease.owner is not None:
            return False
    if result.get("finished"):
        await lease.outlast_earlier_uploads()

    finished = lease.finished_result
    if finished and finished is lease.latest_result and not result.get("finished"):
        # Keep the finished result, since this attempt at more steps did not finish.
        await lease.put({records.FINISHED_RESULT_KEY: finished.dump()})

    attempt = lease.attempt
    origin = {
        "fingerprint": attempt.fingerprint,
        "sources": source_digests(checked),
        "settings": attempt.settings,
        "scores": own_records(lease, checked.name).scores,
    }
    result = with_metadata(result, session.context.metadata)
    stored = records.StoredResult.model_validate(sanitise_result(result, session.context.redactor) | origin)
    await lease.put(
        {records.LOG_KEY: session.log.appended_to(lease.earlier_log), records.RESULT_KEY: stored.dump(), **files}
    )
    return True


async def _try_in_time(session: Session, work: Awaitable[_T], *, warning: str | None = None) -> _T | None:
    """Await a call to the store. If it fails or the deadline passes, give `warning` with the cause and return None."""
    try:
        return await run_until_stopped(session.deadline.has_passed, work)
    except (JobError, StoppedError) as error:
        session.lease.store.retry_seconds = 0  # or the next call would retry for just as long, on a billed GPU
        if warning:
            session.progress.warn(f"{warning}. {str(error) or 'There was no time left.'}")
        return None
