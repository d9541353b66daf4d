"""A running job on the screen: a bar in a terminal, and plain lines anywhere else."""

import contextlib
import time
from types import TracebackType
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from lorapod.cli.terminal import Terminal
from lorapod.client import Job, Status
from lorapod.client.display import activity, figures
from lorapod.core.errors import JobError
from lorapod.core.redact import Link
from lorapod.core.units import duration
from lorapod.runpod_api.rest import CONSOLE

_LINE_SECONDS = 15.0
_STORED_LOG_SECONDS = 15.0


class Display:
    def __init__(self, terminal: Terminal, job: Job, *, logs: bool) -> None:
        self._terminal, self._job, self._logs = terminal, job, logs
        console = terminal.err
        self._live = Live(console=console, transient=True, redirect_stdout=False) if console.is_interactive else None
        self._spinner = Spinner("dots" if console.encoding.startswith("utf") else "line")
        self._told: dict[str, str | None] = {}
        self._log_length, self._log_due, self._line_due, self._line = 0, 0.0, 0.0, ""

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._live:
            self._live.stop()

    def show(self, status: Status) -> None:
        self._tell("Console: ", status.console_url if status.runpod_id and not status.has_ended else None)
        self._tell("SSH: ", status.ssh_command)
        self._tell("Weights & Biases: ", status.tracking_url)
        self._tell("Paused: ", status.detail if status.state == "paused" else None)
        self._tell("Trying again: ", status.trouble)
        if self._logs or status.where == "pod":
            self._show_log(status)
        if self._live:
            self._live.update(self._bar(status))
        elif not status.has_ended and status.state != "paused":
            self._show_line(status)

    def _tell(self, label: str, text: str | None) -> None:
        if text and text != self._told.get(label):
            self._told[label] = text
            self._terminal.say(Link(label + text) if text.startswith(CONSOLE) else label + text)

    def _show_log(self, status: Status) -> None:
        if status.where == "endpoint" and time.monotonic() < self._log_due and not status.has_ended:
            return
        self._log_due = time.monotonic() + _STORED_LOG_SECONDS
        with contextlib.suppress(JobError):
            new = self._job.log()[self._log_length :].rpartition("\n")
            self._log_length += len(new[0] + new[1])
            if new[1]:
                self._terminal.say(new[0], "dim")

    def _show_line(self, status: Status) -> None:
        line = ": ".join(filter(None, [activity(status), status.detail]))
        is_routine = (
            bool(status.step) and status.phase in ("training", "saving", "evaluating") and self._line == "steps"
        )
        if (line != self._line and not is_routine) or time.monotonic() > self._line_due:
            self._line = "steps" if status.step and status.phase == "training" else line
            self._line_due = time.monotonic() + _LINE_SECONDS
            self._terminal.say(" | ".join([line, _count(status), *figures(status)]))

    def _bar(self, status: Status) -> RenderableType:
        text, row = self._terminal.text, Table.grid(padding=(0, 1), expand=True)
        for ratio in (None, None, 1, None):
            row.add_column(ratio=ratio, no_wrap=True)
        if status.state == "starting" and status.start_timeout:
            bar = ProgressBar(status.start_timeout, status.waited)
        else:
            bar = ProgressBar(status.steps_total or 1, status.step, pulse=status.state == "queued")
        row.add_row(self._spinner, text(activity(status).ljust(12), "bold"), bar, text(_count(status)))
        return Group(row, text("  " + " | ".join(filter(None, [status.detail, *figures(status)]))))


def _count(status: Status) -> str:
    if status.state == "starting" and status.start_timeout:
        return f"{duration(status.waited)} of at most {duration(status.start_timeout).removesuffix(' 0 s')}"
    if status.state == "queued":
        return duration(status.waited)
    return f"step {status.step:,}" + (f"/{status.steps_total:,}" if status.steps_total else "")
