"""The log of one job, which is uploaded to its store."""

import collections
import contextlib
import logging
import time
from collections.abc import Iterator

from lorapod.core.redact import Redactor

MAX_BYTES = 2 * 2**20
_MAX_LINES = 20_000


class JobLog(logging.Handler):
    """A log that is kept in memory, because a full disk is among the failures that it must record."""

    def __init__(self, redactor: Redactor) -> None:
        super().__init__()
        self._redactor = redactor
        self._lines: collections.deque[bytes] = collections.deque(maxlen=_MAX_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record)
        if record.levelno > logging.INFO:
            line = f"{record.levelname.capitalize()}: {line}"
        self.add(line)

    def add(self, line: str) -> None:
        timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self._lines.append(f"{timestamp} {self._redactor.text(line)}\n".encode())

    def appended_to(self, earlier_log: bytes) -> bytes:
        """Return the earlier attempts' log followed by this one. If that is too long, its middle is cut out."""
        whole = earlier_log + b"".join(self._lines.copy())
        if len(whole) <= MAX_BYTES:
            return whole
        start, _, _ = whole[: MAX_BYTES // 4].rpartition(b"\n")
        _, _, end = whole[-MAX_BYTES // 2 :].partition(b"\n")
        return start + b"\n[...]\n" + end

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Record all that lorapod logs inside the block."""
        logger = logging.getLogger("lorapod")
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)
