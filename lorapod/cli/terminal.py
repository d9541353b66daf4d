"""A command's output, its questions to the user, and its exit code."""

import contextlib
import enum
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import rich.status
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lorapod.client.home import read_env_files
from lorapod.core.errors import JobError, as_job_error
from lorapod.core.redact import Redactor, SignedUrl
from lorapod.core.results import Result, error_result, with_metadata

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
_PIPED_TABLE_WIDTH = 1000  # so that each row stays on one line, for grep


class ExitCode(enum.IntEnum):
    DONE = 0
    FAILED = 1
    REFUSED = 2
    UNFINISHED = 3
    INTERRUPTED = 130


class Terminal:
    """The output of one command.

    The command's answer goes to stdout. Progress, warnings and errors go to stderr. With --json, stdout gets only the
    JSON, and the answer's text goes to stderr too.
    """

    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        self.redactor = Redactor()
        self.stderr = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._answer_console = self.stderr if as_json else Console(highlight=False, markup=False, emoji=False)
        self._spinner: rich.status.Status | None = None

    @property
    def is_interactive(self) -> bool:
        """Whether a person can see a question and answer it."""
        return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())

    def safe_text(self, value: object, style: str = "") -> Text:
        """Turn any value into text that holds no markup, no escape sequence and no secret."""
        text = value if isinstance(value, SignedUrl) else self.redactor.text(str(value))
        return Text(_CONTROL_CHARACTERS.sub("?", text), style)

    def answer(self, text: str, style: str = "") -> None:
        self._answer_console.print(self.safe_text(text, style), soft_wrap=True)

    def answer_rows(self, rows: Mapping[str, object]) -> None:
        self._print_rows(self._answer_console, rows)

    def answer_table(self, headings: list[str], rows: Iterable[Iterable[object]]) -> None:
        self._print_table(self._answer_console, headings, rows)

    def answer_json(self, result: Any) -> None:
        """Print the result if --json was given, and do nothing otherwise."""
        if self.as_json:
            sys.stdout.write(json.dumps(result, indent=1, default=str) + "\n")

    def info(self, text: str, style: str = "") -> None:
        self.stderr.print(self.safe_text(text, style), soft_wrap=True)

    def info_rows(self, rows: Mapping[str, object]) -> None:
        self._print_rows(self.stderr, rows)

    def info_table(self, headings: list[str], rows: Iterable[Iterable[object]]) -> None:
        self._print_table(self.stderr, headings, rows)

    @contextlib.contextmanager
    def spinner(self, label: str) -> Iterator[rich.status.Status]:
        """Show a spinner while the block runs."""
        with self.stderr.status(label) as self._spinner:
            try:
                yield self._spinner
            finally:
                self._spinner = None

    @contextlib.contextmanager
    def pausing_spinner(self) -> Iterator[None]:
        """Hide the spinner while the block runs, since it would overwrite a question."""
        if self._spinner:
            self._spinner.stop()
        yield
        if self._spinner:
            self._spinner.start()

    def warn(self, *messages: str) -> None:
        for message in messages:
            self._print_problem("Warning: ", "yellow", message)

    def error(self, error: JobError, failure: Result | None = None) -> None:
        """Print an error. With --json, print the `failure` that reports it, if that has more to say."""
        self._print_problem("Error: ", "bold red", str(error))
        failure = failure or error_result(error)
        self.answer_json(with_metadata(self.redactor.data(failure), failure.get("metadata")))

    def ask(self, question: str) -> str:
        """Ask a question, and return the reply. It is empty if the input has ended."""
        self.stderr.print(self.safe_text(f"{question} "), end="", soft_wrap=True)
        reply = sys.stdin.readline()
        if not reply:
            self.stderr.print()
        return reply.strip()

    def confirm(self, question: str) -> None:
        """Ask a question, and raise JobError unless the reply is yes."""
        self.stderr.print(f"{question} [y/N] ", end="")
        reply = sys.stdin.readline() if sys.stdin else ""
        if not reply:
            self.stderr.print()
            raise JobError(
                "invalid_request",
                "Nothing was started, because no answer could be read. To skip the question, pass --yes.",
            )
        if reply.strip().lower() not in ("y", "yes"):
            raise JobError("invalid_request", "Nothing was started.")

    def _print_problem(self, prefix: str, style: str, message: str) -> None:
        line = Text.assemble((prefix, style), self.safe_text(message))
        self.stderr.print(line, soft_wrap=not self.stderr.is_terminal)

    def _print_table(self, console: Console, headings: list[str], rows: Iterable[Iterable[object]]) -> None:
        table = Table(box=None, pad_edge=False)
        for heading in headings:
            table.add_column(heading, overflow="fold")
        for row in rows:
            table.add_row(*(cell if isinstance(cell, Text) else self.safe_text(cell) for cell in row))
        width = None if console.is_terminal else _PIPED_TABLE_WIDTH
        console.print(table, width=width, crop=False)

    def _print_rows(self, console: Console, rows: Mapping[str, object]) -> None:
        """Print labels and values in two columns. A table is not used, because it would break up a long path."""
        label_width = max(len(label) for label in rows) + 2
        for label, value in rows.items():
            line = Text.assemble((label.ljust(label_width), "bold"), self.safe_text(value))
            console.print(line, soft_wrap=True)


def run_command(command: Callable[[Terminal], ExitCode], *, as_json: bool) -> ExitCode:
    """Load the .env files and run a command. Turn whatever it raises into one message and an exit code."""
    logging.getLogger("lorapod").addHandler(logging.NullHandler())
    terminal = Terminal(as_json=as_json)  # for an error in the .env files
    try:
        read_env_files()
        terminal = Terminal(as_json=as_json)  # this one knows the secrets in those files, and their NO_COLOR
        warnings.showwarning = lambda message, *_, **__: terminal.warn(str(message))
        return command(terminal)
    except KeyboardInterrupt:
        terminal.info("Interrupted. To see what is still running, run `lorapod jobs`.")
        return ExitCode.INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout when it exits, which would raise the same error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.FAILED
    except Exception as error:
        if os.environ.get("LORAPOD_DEBUG"):
            raise
        job_error = as_job_error(error, traceback_hint="Set LORAPOD_DEBUG=1 to see the traceback.")
        terminal.error(job_error)
        return ExitCode.REFUSED if job_error.code in ("invalid_request", "dataset") else ExitCode.FAILED
