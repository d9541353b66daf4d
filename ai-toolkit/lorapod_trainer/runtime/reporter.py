"""Telling the log and the worker what the trainer is doing."""

import contextlib
import logging
from collections.abc import Iterable, Iterator

from lorapod.core.errors import JobError
from lorapod.formats import events

log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, emit: events.Emit) -> None:
        self._emit = emit
        self._listeners: tuple[events.Emit, ...] = ()  # never changed in place, as other threads emit too

    def emit(self, event: events.Event) -> None:
        self._emit(event)
        for listener in self._listeners:
            listener(event)

    @contextlib.contextmanager
    def listening(self, listener: events.Emit) -> Iterator[None]:
        """Give each event to `listener` too. It is called in the emitting thread, and must neither wait nor raise."""
        self._listeners += (listener,)
        try:
            yield
        finally:
            self._listeners = tuple(other for other in self._listeners if other is not listener)

    def phase(self, name: events.PhaseName) -> None:
        self.emit(events.Phase(name=name))

    def warn(self, message: str) -> None:
        log.warning("%s", message)
        self.emit(events.Warned(message=message))

    def warn_all(self, messages: Iterable[str]) -> None:
        for message in messages:
            self.warn(message)

    def fail(self, error: JobError) -> None:
        # The event goes first: on a full disk, the log may be what cannot be written.
        self.emit(events.Failed.of(error))
        log.error("%s", error)


def one_line(cause: Exception | str, max_length: int) -> str:
    """Shorten a library's error to one line, to be quoted in a message."""
    return " ".join(str(cause).split())[:max_length]
