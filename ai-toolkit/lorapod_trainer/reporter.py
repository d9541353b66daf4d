"""Tells the log and the worker what the trainer is doing."""

import logging

from lorapod import events
from lorapod.errors import JobError

log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, emit: events.Emit) -> None:
        self.emit = emit

    def phase(self, name: events.PhaseName) -> None:
        self.emit(events.Phase(name=name))

    def warn(self, message: str) -> None:
        log.warning("%s", message)
        self.emit(events.Notice(message=message))

    def fail(self, error: JobError) -> None:
        # The event goes first: on a full disk, the log may be what cannot be written.
        self.emit(events.Failed(code=error.code, message=str(error)))
        log.error("%s", error)
