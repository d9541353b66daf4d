"""Making a job's report and model card. A failure in either is only a warning."""

import asyncio
from collections.abc import Awaitable

from lorapod.core.cancellation import run_until_stopped
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.results import Result
from lorapod.formats.records import StoredPreview
from lorapod.preflight.validate import PreparedJob
from lorapod.report.model_card import CARD, may_replace, model_card
from lorapod.report.page import REPORT, report_page
from lorapod.report.summary import LoraFile, TrainingSummary
from lorapod.stores.privacy import require_private
from lorapod.weights.resolve import found_files
from lorapod.worker.storage.lease import JobLease
from lorapod.worker.train.result import JobOutcome, complete_result
from lorapod.worker.train.session import Session

_THUMBNAIL_SECONDS = 5.0  # at most, because the GPU is billed meanwhile
_REPORT_OVERTIME_SECONDS = 1.0  # taken from the time that the deadline reserves for the last writes


def has_current_report(lease: JobLease, result: Result) -> bool:
    """Tell whether the store's report was made for these LoRAs.

    Such a report is kept, because an attempt that trained nothing could only make a poorer one.
    """
    # The latest result comes first, since its attempt may have replaced the finished job's report.
    stored = lease.latest_result or lease.finished_result
    if stored is None or REPORT not in lease.keys or not getattr(stored, "report", None):
        return False
    stored_loras = [(lora.file, lora.sha256) for lora in stored.loras + stored.last_loras]
    loras = [(lora["file"], lora["sha256"]) for lora in result["loras"] + result["last_loras"]]
    return stored_loras == loras


def summarise(session: Session, outcome: JobOutcome) -> TrainingSummary:
    """Describe the trained LoRA for a report or a model card."""
    job = outcome.job
    result = outcome.result
    previews = list(session.uploader.stored_previews.values())
    if not previews:  # a replayed job has only those that its result lists
        previews = [StoredPreview(**sample) for sample in result["samples"]]
    has_pairs = any(dataset.has_pairs for dataset in job.datasets) if isinstance(job, PreparedJob) else None
    return TrainingSummary(
        has_pairs=has_pairs,
        model_files=found_files(session.settings, job.model, job.process.model),
        name=job.name,
        model=job.model,
        process=job.process,
        uses_builtin_trainer=session.backend.is_builtin,
        redactor=session.context.redactor,
        steps=result["steps_done"],
        loras=[LoraFile(**lora) for lora in result["loras"]],
        last_loras=[LoraFile(**lora) for lora in result["last_loras"]],
        saves=outcome.saves.saves,
        recommendation=outcome.saves.recommendation,
        previews=[preview for preview in previews if (session.outputs.folder / preview.file).exists()],
    )


async def make_report_files(session: Session, outcome: JobOutcome) -> dict[str, bytes]:
    """Return the report and the model card, by their keys in the store.

    An attempt that does not hold the job's name makes neither, since it has none of the job's files.
    """
    job = outcome.job
    holds_name = session.lease.has_claimed and not session.lease.is_superseded
    if not (holds_name and isinstance(job, PreparedJob) and outcome.result["loras"]):
        return {}
    report, card = await asyncio.gather(
        _make_in_time(session, REPORT, _make_report(session, job, outcome), _REPORT_OVERTIME_SECONDS),
        # The card gets no overtime: it reads from the store, and a read that is cut short kills the store's process.
        _make_in_time(session, CARD, _make_model_card(session, outcome), 0),
    )
    return {key: content for key, content in {REPORT: report, CARD: card}.items() if content}


async def _make_in_time(
    session: Session, key: str, work: Awaitable[bytes | None], overtime_seconds: float
) -> bytes | None:
    """Return what `work` makes. If it fails or time runs out, warn and return None."""
    try:
        return await run_until_stopped(lambda: session.deadline.seconds_left() + overtime_seconds <= 0, work)
    except Exception as error:
        if isinstance(error, JobError) and error.code == "store":
            session.lease.store.retry_seconds = 0  # or the next call would retry for just as long
        session.progress.warn(f"{key} could not be created. {str(error) or 'There was no time left.'}")
        return None


async def _make_model_card(session: Session, outcome: JobOutcome) -> bytes | None:
    store = session.lease.store
    files = await store.read([CARD])  # read only now, since a user may have added one while the job ran
    if not may_replace(files.get(CARD)):
        session.progress.warn(
            f"{store.job_url}/{CARD} was written or edited by someone else, so lorapod did not replace it."
        )
        return None
    return await asyncio.to_thread(lambda: model_card(summarise(session, outcome)))


async def _make_report(session: Session, job: PreparedJob, outcome: JobOutcome) -> bytes:
    # The store may have been made public since the job began.
    await require_private(session.lease.store, allow_public=job.params.allow_public_store)
    outputs = session.outputs
    result = complete_result(session, outcome, links={})
    seconds = min(_THUMBNAIL_SECONDS, session.deadline.seconds_left() + _REPORT_OVERTIME_SECONDS / 2)

    def render() -> bytes:
        summary = summarise(session, outcome)
        return report_page(
            summary, result, job.datasets, outputs, seconds, uses_builtin_trainer=session.backend.is_builtin
        )

    page = await asyncio.to_thread(render)
    if not session.in_place:
        await asyncio.to_thread(atomic_write, outputs.folder / REPORT, page)
    return page
