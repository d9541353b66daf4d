"""Both ends of a helper process that does one thing, and reports paths or a failure."""

import asyncio
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from lorapod.core import log
from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import Code, JobError, as_job_error
from lorapod.formats import events
from lorapod.process.supervisor import supervise


def tune_hub() -> None:
    """huggingface_hub reads these when it is imported."""
    os.environ.setdefault("HF_XET_HIGH_PERFORMANCE", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def run_child(work: Callable[[], Mapping[str, Path]], code: Code) -> int:
    """The helper's main function. `code` is for failures that have no known cause."""
    tune_hub()
    log.configure()
    emit = events.emitter()
    try:
        paths = work()
    except Exception as error:
        if not isinstance(error, JobError):
            logging.getLogger("lorapod").exception("The helper process failed")
        emit(events.Failed.of(as_job_error(error, code)))
        return 1
    emit(events.Found(paths={name: str(path) for name, path in paths.items()}))
    return 0


async def ask_child(
    arguments: Sequence[str],
    *,
    what: str,
    code: Code,
    stop: asyncio.Event,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> dict[str, Path]:
    """Run `python -m <arguments>`, and return its paths or raise its failure."""
    seen: list[events.Event] = []
    ending = await supervise([sys.executable, "-m", *arguments], on_event=seen.append, stop=stop, env=env, cwd=cwd)
    for event in seen:
        if isinstance(event, events.Failed):
            raise event.as_error()
        if isinstance(event, events.Found):
            return {name: Path(path) for name, path in event.paths.items()}
    raise StoppedError if ending.stopped else ending.error(what, code)
