"""The progress of a running job: a bar in a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from lorapod.cli.terminal import Terminal
from lorapod.client import Job, Status
from lorapod.client.display import activity, figures, store_warning
from lorapod.core.errors import JobError
from lorapod.core.redact import SignedUrl
from lorapod.core.units import format_duration
from lorapod.runpod_api.rest import CONSOLE

_REPEAT_LINE_SECONDS = 15.0
_ENDPOINT_LOG_SECONDS = 15.0  # an endpoint's log is read from the store, so it is read less often
_TRAINING_PHASES = ("training", "saving", "evaluating")


@dataclass
class Shown:
    """What a command has printed about a job, so that following the job again repeats nothing."""

    announcements: dict[str, str] = field(default_factory=dict)  # the latest text under each label
    log_characters: int = 0


def follow(
    terminal: Terminal,
    job: Job,
    *,
    logs: bool,
    until: Callable[[Status], bool] | None = None,
    shown: Shown | None = None,
) -> Status:
    """Show a job's progress until it ends or `until` is true, and return its last status."""
    with _ProgressDisplay(terminal, job, shown or Shown(), logs=logs) as display:
        display.show(job.status)
        for status in job.follow():
            display.show(status)
            if until and until(status):
                break
    return status


def step_fraction(status: Status) -> str:
    """Return text such as "250/1,000", or "250" while the total is unknown."""
    if status.steps_total:
        return f"{status.step:,}/{status.steps_total:,}"
    return f"{status.step:,}"


class _ProgressDisplay:
    def __init__(self, terminal: Terminal, job: Job, shown: Shown, *, logs: bool) -> None:
        self._terminal = terminal
        self._job = job
        self._logs = logs
        console = terminal.stderr
        self._live = Live(console=console, transient=True, redirect_stdout=False) if console.is_interactive else None
        self._spinner = Spinner("line" if console.options.ascii_only else "dots")
        self._shown = shown
        self._next_log_at = 0.0
        self._last_headline = ""
        self._last_line_was_training = False
        self._next_line_at = 0.0

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, status: Status) -> None:
        if status.runpod_id and not status.has_ended:
            self._announce("RunPod console", status.console_url)
        self._announce("SSH", status.ssh_command)
        self._announce("Weights & Biases", status.tracking_url)
        if status.state == "paused":
            self._announce("Paused", status.detail)
        self._announce("Warning", store_warning(status))
        self._announce("Retrying after an error", status.trouble)

        if self._logs or status.where == "pod":
            self._print_new_log_lines(status)
        if self._live:
            self._live.update(self._render_bar(status))
        elif not status.has_ended and status.state != "paused":
            self._print_plain_line(status)

    def _announce(self, label: str, text: str | None) -> None:
        """Print a fact about the job once, and again whenever it changes."""
        if not text or text == self._shown.announcements.get(label):
            return
        self._shown.announcements[label] = text
        line = f"{label}: {text}"
        # A SignedUrl is not redacted, so the id in an address of RunPod's console stays whole.
        self._terminal.info(SignedUrl(line) if text.startswith(CONSOLE) else line)

    def _print_new_log_lines(self, status: Status) -> None:
        if status.where == "endpoint" and time.monotonic() < self._next_log_at and not status.has_ended:
            return
        self._next_log_at = time.monotonic() + _ENDPOINT_LOG_SECONDS
        try:
            new_text = self._job.log()[self._shown.log_characters :]
        except JobError:
            return
        whole_lines, newline, _unfinished_line = new_text.rpartition("\n")
        if newline:
            self._shown.log_characters += len(whole_lines) + len(newline)
            self._terminal.info(whole_lines, "dim")

    def _print_plain_line(self, status: Status) -> None:
        """Print a line when the job starts to do something else, and otherwise at a fixed interval."""
        headline = activity(status)
        if status.detail:
            headline += f": {status.detail}"
        # Once steps are being made, the frequent switches to saving and evaluating are not worth a line.
        is_still_training = self._last_line_was_training and bool(status.step) and status.phase in _TRAINING_PHASES
        has_changed = self._last_line_was_training or headline != self._last_headline
        if (has_changed and not is_still_training) or time.monotonic() > self._next_line_at:
            self._last_headline = headline
            self._last_line_was_training = bool(status.step) and status.phase == "training"
            self._next_line_at = time.monotonic() + _REPEAT_LINE_SECONDS
            self._terminal.info(" | ".join([headline, _counter(status), *figures(status)]))

    def _render_bar(self, status: Status) -> RenderableType:
        if status.state == "starting" and status.start_timeout:
            bar = ProgressBar(status.start_timeout, status.waited)
        else:
            bar = ProgressBar(status.steps_total or 1, status.step, pulse=status.state == "queued")
        label = self._terminal.safe_text(activity(status).ljust(12), "bold")
        counter = self._terminal.safe_text(_counter(status))

        first_line = Table.grid(padding=(0, 1), expand=True)
        for ratio in (None, None, 1, None):  # the bar takes the width that the others leave
            first_line.add_column(ratio=ratio, no_wrap=True)
        first_line.add_row(self._spinner, label, bar, counter)
        details = " | ".join(text for text in [status.detail, *figures(status)] if text)
        return Group(first_line, self._terminal.safe_text(f"  {details}"))


def _counter(status: Status) -> str:
    """Return the time waited while the job has no worker, and its step after that."""
    if status.state == "starting" and status.start_timeout:
        limit = format_duration(status.start_timeout).removesuffix(" 0 s")
        return f"{format_duration(status.waited)} of at most {limit}"
    if status.state == "queued":
        return format_duration(status.waited)
    if status.action == "generate":
        return f"{step_fraction(status)} done"
    return f"step {step_fraction(status)}"
