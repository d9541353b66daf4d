"""Downloading the image encoder while the job trains. Nothing waits for it, and no failure in it ends the job.

The trainer looks for the encoder at each round of previews, and scores the round if it is there.
"""

import asyncio
import contextlib

from lorapod.config.scoring import no_scores_warning
from lorapod.core.cancellation import StoppedError, run_uninterrupted
from lorapod.core.errors import JobError
from lorapod.preflight.validate import PreparedJob
from lorapod.weights.cache_dirs import in_use
from lorapod.weights.download_task import ScoreModelTask, provide_weights
from lorapod.weights.score_model import needed_score_model
from lorapod.worker.train.session import Session


def start_download(session: Session, job: PreparedJob) -> asyncio.Task[None] | None:
    """Start finding or downloading the encoder, if the job's previews are scored. It ends with the attempt."""
    source = needed_score_model(session.settings, job.model, job.process, job.datasets)
    if source is None:
        return None
    held = session.cleanup.enter_context(contextlib.ExitStack())
    download = asyncio.create_task(_download(session, source, held), name=source)
    session.cleanup.push_async_callback(_cancel, download)
    return download


def warn_if_too_late(session: Session, download: asyncio.Task[None] | None) -> None:
    """Give the job's warning if training has ended before the download, and has left previews without scores."""
    first_step = session.progress.resumed_from or 0
    has_new_previews = any(step > first_step for step, _ in session.uploader.stored_previews)
    if download and has_new_previews and download.cancel():
        cause = f"The download of {download.get_name()} had not finished when training ended."
        session.progress.warn(no_scores_warning(cause))


async def _download(session: Session, source: str, held: contextlib.ExitStack) -> None:
    try:
        paths = await provide_weights(session.settings, ScoreModelTask(score_model=source), session.context.stop)
    except StoppedError:
        return
    except (JobError, OSError) as error:
        session.progress.warn(no_scores_warning(error))
        return
    held.enter_context(in_use(session.settings, paths.values()))


async def _cancel(download: asyncio.Task[None]) -> None:
    download.cancel()
    await run_uninterrupted(asyncio.gather(download, return_exceptions=True))
