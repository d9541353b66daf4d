"""Running one task in a helper process, which reports either the paths that it produced or a failure.

The worker calls `run_subtask`, and the helper process calls `subtask_main`.
"""

import asyncio
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from lorapod.core import log
from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import ErrorCode, JobError, as_job_error
from lorapod.formats import events
from lorapod.process.supervisor import supervise


def configure_hub() -> None:
    """Turn on fast Hub transfers and turn off telemetry. Call this before huggingface_hub is imported."""
    os.environ.setdefault("HF_XET_HIGH_PERFORMANCE", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def subtask_main(work: Callable[[], Mapping[str, Path]], code: ErrorCode) -> int:
    """Run `work` as a helper process's main function, report its outcome to the worker, and return the exit code.

    `code` is the error code for a failure that has no known cause.
    """
    configure_hub()
    log.configure()
    emit = events.open_emitter()
    try:
        paths = work()
    except Exception as error:
        if not isinstance(error, JobError):
            logging.getLogger("lorapod").exception("The helper process failed")
        emit(events.Failed.of(as_job_error(error, code)))
        return 1
    emit(events.TaskDone(paths={name: str(path) for name, path in paths.items()}))
    return 0


async def run_subtask(
    arguments: Sequence[str],
    *,
    what: str,
    code: ErrorCode,
    stop: asyncio.Event,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> dict[str, Path]:
    """Run `python -m <arguments>`, and return the paths that it reports or raise its failure.

    If the process dies without a report, the error has the code `code` and calls the process `what`.
    """
    received: list[events.Event] = []
    command = [sys.executable, "-m", *arguments]
    process_exit = await supervise(command, on_event=received.append, stop=stop, env=env, cwd=cwd)
    for event in received:
        if isinstance(event, events.Failed):
            raise event.as_error()
        if isinstance(event, events.TaskDone):
            return {name: Path(path) for name, path in event.paths.items()}
    if process_exit.stopped:
        raise StoppedError
    raise process_exit.error(what, code)
