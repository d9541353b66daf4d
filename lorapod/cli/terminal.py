"""What a command says and asks, and how it ends."""

import enum
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lorapod.client.home import read_env_files
from lorapod.core.errors import JobError, as_job_error
from lorapod.core.redact import Link, Redactor
from lorapod.core.results import failure

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Exit(enum.IntEnum):
    DONE = 0
    FAILED = 1
    REFUSED = 2
    UNFINISHED = 3
    INTERRUPTED = 130


class Terminal:
    """A command's answer goes to stdout, and all else to stderr."""

    def __init__(self, *, as_json: bool) -> None:
        self.as_json, self.redactor = as_json, Redactor()
        self.err = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self.out = self.err if as_json else Console(highlight=False, markup=False, emoji=False)

    def text(self, text: object, style: str = "") -> Text:
        """Never markup, an escape sequence or a secret, wherever it comes from."""
        return Text(_CONTROLS.sub("?", text if isinstance(text, Link) else self.redactor.text(str(text))), style)

    def say(self, text: str, style: str = "", *, is_answer: bool = False) -> None:
        (self.out if is_answer else self.err).print(self.text(text, style), soft_wrap=True)

    def warn(self, *messages: str) -> None:
        for message in messages:
            self.err.print(
                Text.assemble(("Warning: ", "yellow"), self.text(message)), soft_wrap=not self.err.is_terminal
            )

    def rows(self, rows: Mapping[str, object], *, is_answer: bool = False) -> None:
        """Not a table, so that a long path stays in one piece."""
        width = max(map(len, rows)) + 2
        for label, value in rows.items():
            line = Text.assemble((label.ljust(width), "bold"), self.text(value))
            (self.out if is_answer else self.err).print(line, soft_wrap=True)

    def table(self, heads: list[str], rows: Iterable[Iterable[object]]) -> None:
        table = Table(box=None, pad_edge=False)
        for head in heads:
            table.add_column(head, overflow="fold")
        for row in rows:
            table.add_row(*(cell if isinstance(cell, Text) else self.text(cell) for cell in row))
        self.out.print(table, width=None if self.out.is_terminal else 1000, crop=False)

    def answer(self, result: Any) -> None:
        if self.as_json:
            sys.stdout.write(json.dumps(result, indent=1, default=str) + "\n")

    def confirm(self, question: str, *, yes: bool) -> None:
        if yes:
            return
        self.err.print(f"{question} [y/N] ", end="")
        if not (reply := sys.stdin.readline() if sys.stdin else ""):
            self.err.print()
            raise JobError("invalid_request", "There is no one to ask, so nothing was started: pass --yes.")
        if reply.strip().lower() not in ("y", "yes"):
            raise JobError("invalid_request", "Nothing was started.")

    def fail(self, error: JobError) -> None:
        self.err.print(Text.assemble(("Error: ", "bold red"), self.text(error)), soft_wrap=not self.err.is_terminal)
        self.answer(self.redactor.data(failure(error)))


def run_command(command: Callable[[Terminal], Exit], *, as_json: bool) -> Exit:
    logging.getLogger("lorapod").addHandler(logging.NullHandler())
    terminal = Terminal(as_json=as_json)
    try:
        read_env_files()
        terminal = Terminal(as_json=as_json)  # which knows their secrets, and NO_COLOR
        warnings.showwarning = lambda message, *_, **__: terminal.warn(str(message))
        return command(terminal)
    except KeyboardInterrupt:
        terminal.say("Interrupted. `lorapod jobs` shows what is still running.")
        return Exit.INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.FAILED
    except Exception as error:
        if os.environ.get("LORAPOD_DEBUG"):
            raise
        known = as_job_error(error, traceback_hint="LORAPOD_DEBUG=1 shows the traceback.")
        terminal.fail(known)
        return Exit.REFUSED if known.code in ("invalid_request", "dataset") else Exit.FAILED
