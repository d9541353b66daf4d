"""An attempt's last writes. None of them may cost the caller a LoRA that is already in the store."""

import asyncio
import contextlib
import itertools
import logging
import shutil
from collections.abc import Awaitable, Mapping
from pathlib import Path
from typing import TypeVar

from lorapod.core.cancellation import StoppedError, until
from lorapod.core.errors import JobError
from lorapod.core.results import Result, failure, publishable
from lorapod.formats import records
from lorapod.formats.output_folder import checkpoints_among
from lorapod.report.model_card import CARD
from lorapod.report.page import REPORT
from lorapod.report.push_to_hub import push, push_location
from lorapod.run_state import scratch
from lorapod.stores.base import Files, StoreLocation
from lorapod.worker.train import report_files
from lorapod.worker.train.result import completed
from lorapod.worker.train.session import Attempt

log = logging.getLogger(__name__)
_T = TypeVar("_T")


async def publish(attempt: Attempt, result: Result) -> Result:
    ledger = attempt.ledger
    keys = [entry["file"] for entry in (*result["loras"], *result["last_loras"], *result["samples"])]
    links = (await _try(attempt, "There are no links", ledger.store.links([*keys, REPORT])) if keys else None) or {}
    has_report = report_files.is_reported(ledger, result)
    pages = {} if has_report else await report_files.pages_of(attempt, result)
    if has_report and ledger.store.place.kind != "folder":  # whose path is on this worker
        fetching = ledger.store.get({REPORT: attempt.outputs.folder / REPORT})
        await _try(attempt, f"{REPORT} is only in the store", fetching)
    if ledger.begun:
        stored = _with_report(completed(attempt, result, {}), {}, exists=has_report or REPORT in pages)
        is_written = await _end(attempt, result["stop_reason"], {"status": "success"} | stored, pages)
        has_report = has_report or (is_written and REPORT in pages)
    if ledger.superseded and not result["finished"]:
        raise ledger.taken_over()
    if result["finished"] and (place := push_location(attempt.job.process.save)):
        try:
            await until(attempt.deadline.has_passed, _push(attempt, place, result))
            result = result | {"pushed_to": str(place)}
        except StoppedError:
            attempt.record.warn(f"There was no time to push the LoRA to {place}: send the job again.")
    _clear_disk(attempt, keys)
    _release_disk(attempt, result["steps_done"], keys if result["replayed"] else [])
    result = _with_report(completed(attempt, result, links), links, exists=has_report)
    for lora in result["loras"]:
        log.info("LoRA: %s/%s", ledger.store.location, lora["file"])
    return result


async def publish_failure(attempt: Attempt, error: JobError) -> None:
    ledger = attempt.ledger
    if not ledger.begun:
        return
    _release_disk(attempt, ledger.own.save.step if ledger.own.save else 0, [])
    if error.code == "store":  # it has had its time
        ledger.store.patience = 0
    # Nothing is left in another job's folder, nor for a mere mistake in a folder that is no store.
    if (error.code == "conflict" and not ledger.superseded) or (attempt.store is None and not ledger.own.claim):
        await _try(attempt, None, ledger.withdraw())
    else:
        attempt.log.add(f"Error: {error}")
        await _end(attempt, error.code, failure(error) | {"job_name": attempt.job.name}, {})


def _with_report(result: Result, links: Mapping[str, str], *, exists: bool) -> Result:
    if not exists:
        return result | {"report": None}
    entry = {"file": REPORT, "path": str(Path(result["loras"][0]["path"]).with_name(REPORT))}
    return result | {"report": entry | ({"url": links[REPORT]} if REPORT in links else {})}


async def _push(attempt: Attempt, place: StoreLocation, result: Result) -> None:
    settings, kept_in = attempt.context.settings, attempt.ledger.store.location
    trained = await asyncio.to_thread(report_files.trained_of, attempt, result)
    attempt.record.warn(*await push(settings, place, attempt.outputs, kept_in, trained))


async def _end(attempt: Attempt, how: str, result: Result, pages: Files) -> bool:
    """Whether the result, and with it the pages, are in the store."""
    ledger = attempt.ledger
    await ledger.close()
    is_written = not ledger.superseded and await _try(
        attempt, f"{records.RESULT} is not in the store", _write_result(attempt, result, pages)
    )
    await _try(attempt, "The last of this attempt's spend is not in the store", ledger.end(how))
    if ledger.own.claim and not ledger.superseded and ledger.store.interrupted:
        await _try(attempt, None, ledger.store.tidy())
    return bool(is_written)


async def _write_result(attempt: Attempt, result: Result, pages: Files) -> bool:
    ledger = attempt.ledger
    if not ledger.own.claim:
        await ledger.read()
        if ledger.owner is not None:
            return False
    if ledger.finished and not result.get("finished") and ledger.result is ledger.finished:
        await ledger.put({records.FINISHED: ledger.finished.dump()})
    made_from = {"fingerprint": ledger.own.fingerprint, "sources": attempt.sources}
    stored = records.StoredResult.model_validate(publishable(result, attempt.context.redactor) | made_from)
    await ledger.put({records.LOG: attempt.log.after(ledger.earlier_log), records.RESULT: stored.dump(), **pages})
    return True


async def _try(attempt: Attempt, otherwise: str | None, work: Awaitable[_T]) -> _T | None:
    try:
        return await until(attempt.deadline.has_passed, work)
    except (JobError, StoppedError) as error:
        attempt.ledger.store.patience = 0  # the next would wait as long, on a paid GPU
        if otherwise:
            attempt.record.warn(f"{otherwise}. {str(error) or 'There was no time left.'}")
        return None


def _clear_disk(attempt: Attempt, kept: list[str]) -> None:
    """A warm worker would fill its disk with what the store holds already. The result's own files stay."""
    outputs, stored = attempt.outputs, checkpoints_among(attempt.ledger.keys)
    if attempt.in_place or attempt.job.callers_folder or not attempt.ledger.own.claim:
        return
    if max(outputs.checkpoints(), default=None) in stored:
        shutil.rmtree(outputs.checkpoint(0).parent, ignore_errors=True)
        for key in set(itertools.chain(*outputs.saves_among(outputs.keys()).values())) - set(kept):
            with contextlib.suppress(OSError):
                (outputs.folder / key).unlink()


def _release_disk(attempt: Attempt, stored_step: int, replayed: list[str]) -> None:
    """On a serverless worker the job's own files go a few jobs later, unless the store lacks the newest of them.

    Without a claim, the saves on the disk may be another job's, and only the `replayed` ones are known to be stored.
    """
    outputs, keys = attempt.outputs, list(replayed)
    if not attempt.context.deployed or attempt.in_place or attempt.job.callers_folder:
        return
    stored_checkpoint = max(checkpoints_among(attempt.ledger.keys), default=0)
    is_stored = outputs.newest_step() <= stored_step and max(outputs.checkpoints(), default=0) <= stored_checkpoint
    if attempt.ledger.own.claim and is_stored:
        keys += [*itertools.chain(*outputs.saves_among(outputs.keys()).values())]
        keys += [outputs.key(path) for path in (*outputs.checkpoints().values(), *outputs.captions.rglob("*"))]
        keys += [outputs.key(path) for _, _, path in outputs.samples()]
    if replayed or (attempt.ledger.own.claim and is_stored):
        keys += [outputs.job_file.name, outputs.metrics.name, REPORT, CARD, records.RESULT, records.LOG]
    paths = [outputs.folder / key for key in ("", "samples", "resume", "captions", *keys)]
    scratch.release(attempt.folder, filter(Path.exists, paths))
