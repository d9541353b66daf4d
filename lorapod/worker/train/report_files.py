"""An attempt's report and model card. Whatever goes wrong with one is a warning."""

import asyncio
from collections.abc import Awaitable

from lorapod.core.cancellation import until
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.results import Result
from lorapod.formats.records import StoredPreview
from lorapod.preflight.validate import PreparedJob
from lorapod.report.model_card import CARD, is_ours, model_card
from lorapod.report.page import REPORT, report_page
from lorapod.report.summary import LoraFile, TrainingSummary
from lorapod.worker.train.lease import JobLease
from lorapod.worker.train.result import completed
from lorapod.worker.train.session import Attempt

PICTURE_SECONDS = 5.0  # the GPU is paid for meanwhile
_BORROWED_SECONDS = 1.0  # of the deadline's time for the last writes


def is_reported(ledger: JobLease, result: Result) -> bool:
    """Whether the store's report was made for these LoRAs. An attempt that trained nothing has less to tell."""
    loras = [(lora["file"], lora["sha256"]) for lora in result["loras"] + result["last_loras"]]
    stored = ledger.result or ledger.finished  # a later attempt may have replaced the finished one's
    return bool(
        stored
        and REPORT in ledger.keys
        and getattr(stored, "report", None)
        and [(lora.file, lora.sha256) for lora in stored.loras + stored.last_loras] == loras
    )


def trained_of(attempt: Attempt, result: Result) -> TrainingSummary:
    job = attempt.job
    previews = list(attempt.mirror.previews.values()) or [StoredPreview(**sample) for sample in result["samples"]]
    return TrainingSummary(
        name=job.name,
        model=job.model,
        process=job.process,
        redactor=attempt.context.redactor,
        steps=result["steps_done"],
        loras=[LoraFile(**lora) for lora in result["loras"]],
        last_loras=[LoraFile(**lora) for lora in result["last_loras"]],
        previews=[preview for preview in previews if (attempt.outputs.folder / preview.file).exists()],
    )


async def pages_of(attempt: Attempt, result: Result) -> dict[str, bytes]:
    """For the store. There are none from an attempt that has not taken the job over, as it has none of its files."""
    if not (result["loras"] and attempt.ledger.own.claim) or attempt.ledger.superseded:
        return {}
    report, card = await asyncio.gather(
        _made(attempt, REPORT, _report(attempt, result), _BORROWED_SECONDS),
        _made(attempt, CARD, _card(attempt, result), 0),  # cutting its read short would cost the store's process
    )
    return {key: page for key, page in {REPORT: report, CARD: card}.items() if page}


async def _made(attempt: Attempt, key: str, work: Awaitable[bytes | None], borrowed: float) -> bytes | None:
    try:
        return await until(lambda: attempt.deadline.left() + borrowed <= 0, work)
    except Exception as error:
        if isinstance(error, JobError) and error.code == "store":  # the next would wait as long
            attempt.ledger.store.patience = 0
        attempt.record.warn(f"{key} was not made. {str(error) or 'There was no time left.'}")
        return None


async def _card(attempt: Attempt, result: Result) -> bytes | None:
    store = attempt.ledger.store
    if not is_ours((await store.read([CARD])).get(CARD)):  # it may have come while the job ran
        attempt.record.warn(f"{store.location}/{CARD} is not as lorapod wrote it, and was left as it is.")
        return None
    return await asyncio.to_thread(lambda: model_card(trained_of(attempt, result)))


async def _report(attempt: Attempt, result: Result) -> bytes:
    job, outputs, whole = attempt.job, attempt.outputs, completed(attempt, result, {})
    assert isinstance(job, PreparedJob)
    seconds = min(PICTURE_SECONDS, attempt.deadline.left() + _BORROWED_SECONDS / 2)
    own_trainer = attempt.context.settings.own_trainer

    def make() -> bytes:
        return report_page(trained_of(attempt, result), whole, job.datasets, outputs, seconds, own_trainer=own_trainer)

    page = await asyncio.to_thread(make)
    if not attempt.in_place:
        await asyncio.to_thread(atomic_write, outputs.folder / REPORT, page)
    return page
