"""Logging to standard output, with secrets masked."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import TextIO

from lorapod.core.redact import Redactor


class _Handler(logging.Handler):
    def __init__(self, file: TextIO | None) -> None:
        super().__init__()
        self._file = file
        self._redactor = Redactor()

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.capitalize()}: "
        line = prefix + self._redactor.text(self.format(record)) + "\n"
        for stream in filter(None, (sys.stdout, self._file)):
            encoding = stream.encoding or "utf-8"
            with contextlib.suppress(OSError, ValueError):  # a closed or full log must not end a paid run
                stream.write(line.encode(encoding, "backslashreplace").decode(encoding))
                stream.flush()


def configure(*packages: str, file: Path | None = None, quiet: bool = False) -> None:
    """Called once by each entry point. Of a job's several processes all but the first are `quiet`."""
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
    handler = _Handler(file.open("a", encoding="utf-8") if file else None)
    for package in ("lorapod", *packages):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(logging.ERROR if quiet else logging.INFO)
        logger.propagate = False
