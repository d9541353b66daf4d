"""An attempt's last writes. None of them may cost the caller a LoRA that is already in the store."""

import contextlib
import itertools
import logging
import shutil
from collections.abc import Awaitable
from typing import TypeVar

from lorapod.errors import JobError
from lorapod.job.attempt import Attempt
from lorapod.job.result import Result, completed
from lorapod.keeping import records
from lorapod.outputs import checkpoints_among
from lorapod.process.waiting import StoppedError, until
from lorapod.results import failure, publishable
from lorapod.stores.push import push, push_place

log = logging.getLogger(__name__)
_T = TypeVar("_T")


async def publish(attempt: Attempt, result: Result) -> Result:
    ledger, keys = attempt.ledger, [entry["file"] for entry in result["loras"] + result["samples"]]
    links = await _try(attempt, "There are no links", ledger.store.links(keys)) if keys else {}
    if ledger.begun:
        await _end(attempt, result["stop_reason"], {"status": "success"} | completed(attempt, result, {}))
    if ledger.superseded and not result["finished"]:
        raise ledger.taken_over()
    if result["finished"] and (place := push_place(attempt.job.process.save)):
        try:
            await until(
                attempt.deadline.has_passed,
                push(attempt.context.settings, place, attempt.outputs, ledger.store.location),
            )
            result = result | {"pushed_to": str(place)}
        except StoppedError:
            attempt.record.warn(f"There was no time to push the LoRA to {place}: send the job again.")
    _clear_disk(attempt, keys)
    result = completed(attempt, result, links or {})
    for lora in result["loras"]:
        log.info("LoRA: %s/%s", ledger.store.location, lora["file"])
    return result


async def publish_failure(attempt: Attempt, error: JobError) -> None:
    ledger = attempt.ledger
    if not ledger.begun:
        return
    if error.code == "store":  # it has had its time
        ledger.store.patience = 0
    # Nothing is left in another job's folder, nor for a mere mistake in a folder that is no store.
    if (error.code == "conflict" and not ledger.superseded) or (attempt.store is None and not ledger.own.claim):
        await _try(attempt, None, ledger.withdraw())
    else:
        attempt.log.add(f"Error: {error}")
        await _end(attempt, error.code, failure(error) | {"job_name": attempt.job.name})


async def _end(attempt: Attempt, how: str, result: Result) -> None:
    ledger = attempt.ledger
    await ledger.close()
    if not ledger.superseded:
        await _try(attempt, f"{records.RESULT} is not in the store", _write_result(attempt, result))
    await _try(attempt, "The last of this attempt's spend is not in the store", ledger.end(how))
    if ledger.own.claim and not ledger.superseded and ledger.store.interrupted:
        await _try(attempt, None, ledger.store.tidy())


async def _write_result(attempt: Attempt, result: Result) -> None:
    ledger = attempt.ledger
    if not ledger.own.claim:
        await ledger.read()
        if ledger.owner is not None:
            return
    if ledger.finished and not result.get("finished") and ledger.result is ledger.finished:
        await ledger.put({records.FINISHED: ledger.finished.dump()})
    made_from = {"fingerprint": ledger.own.fingerprint, "sources": attempt.sources}
    stored = records.Result.model_validate(publishable(result, attempt.context.redactor) | made_from)
    await ledger.put({records.LOG: attempt.log.after(ledger.earlier_log), records.RESULT: stored.dump()})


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
