"""A job's own log, for its store."""

import collections
import contextlib
import logging
import time
from collections.abc import Iterator

from lorapod.core.redact import Redactor

MOST_BYTES = 2 * 2**20


class JobLog(logging.Handler):
    """Kept in memory, since a full disk is among the things that it must tell."""

    def __init__(self, redactor: Redactor) -> None:
        super().__init__()
        self._redactor = redactor
        self._lines: collections.deque[bytes] = collections.deque(maxlen=20_000)

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.capitalize()}: "
        self.add(level + self.format(record))

    def add(self, line: str) -> None:
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self._lines.append(f"{when} {self._redactor.text(line)}\n".encode())

    def after(self, earlier: bytes) -> bytes:
        """The earlier attempts' log and this one's; of a long one, the start and the end."""
        data = earlier + b"".join(self._lines.copy())
        if len(data) <= MOST_BYTES:
            return data
        start, end = data[: MOST_BYTES // 4].rpartition(b"\n")[0], data[-MOST_BYTES // 2 :].partition(b"\n")[2]
        return start + b"\n[...]\n" + end

    @contextlib.contextmanager
    def listening(self) -> Iterator["JobLog"]:
        logger = logging.getLogger("lorapod")
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
        logger.addHandler(self)
        try:
            yield self
        finally:
            logger.removeHandler(self)
