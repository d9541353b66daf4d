"""Turning a child's raw output into log lines."""

import codecs
import re
import time
from collections.abc import Callable

BAR_SECONDS = 10.0
_LONGEST_LINE = 8000
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")
_LINE = re.compile(r"([^\r\n]*)(\r*\n|\r+(?=[^\r\n]))")
_BAR = re.compile(r"\d+%\|")


class LogLines:
    """Takes any bytes. A progress bar, which redraws itself, is let through every few seconds."""

    def __init__(self, write: Callable[[str], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._write = write
        self._clock = clock
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = ""
        self._next_bar = 0.0

    def feed(self, data: bytes) -> None:
        text, position = self._pending + self._decoder.decode(data), 0
        while match := _LINE.match(text, position):
            # Nested bars end their redraws with a newline and a cursor move.
            self._line(match[1], redrawn="\n" not in match[2] or "\x1b[A" in match[1])
            position = match.end()
        self._pending = text[position:]
        if len(self._pending) > _LONGEST_LINE:
            # Cut at a space, so that a secret stays in one piece and can be masked.
            head, space, tail = self._pending.rpartition(" ")
            head, self._pending = (head, tail) if space and len(tail) < 1000 else (self._pending, "")
            self._line(head, redrawn=False)

    def close(self) -> None:
        self._line(self._pending + self._decoder.decode(b"", final=True), redrawn=False)
        self._pending = ""

    def _line(self, raw: str, *, redrawn: bool) -> None:
        line = _ESCAPES.sub("", raw).rstrip()
        if not line:
            return
        if redrawn or (_BAR.search(line) and "100%|" not in line and line.endswith("]")):
            if self._clock() < self._next_bar:
                return
            self._next_bar = self._clock() + BAR_SECONDS
        self._write(line)
