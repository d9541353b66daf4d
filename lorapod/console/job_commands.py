"""The slow things that a user tells a job to do. Each runs in a thread, so that every tab can show it at once."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from lorapod.client import Job, Status
from lorapod.console.render import error_message

CommandKind = Literal["stop", "interrupt", "recover", "discard"]


@dataclass(frozen=True)
class ResumeLimits:
    """The new total and cap that a resume was quoted with. None leaves one as it is."""

    steps: int | None
    max_cost_usd: float | None


@dataclass
class JobCommand:
    """One command, and how it is going."""

    kind: CommandKind
    runpod_id: str | None  # of the job's latest run when the command was given
    is_running: bool = True
    note: str = ""  # a sentence from the client on what it costs
    error: str | None = None

    @property
    def is_stop(self) -> bool:
        return self.kind in ("stop", "interrupt")


class JobCommands:
    """The latest command for one job."""

    def __init__(self, open_job: Callable[[], Job]) -> None:
        self._open_job = open_job
        self._lock = threading.Lock()
        self._latest: JobCommand | None = None

    def give(self, kind: CommandKind, status: Status) -> None:
        """Start a command, unless it is running already."""
        with self._lock:
            if self._latest and self._latest.is_running and self._latest.kind == kind:
                return
            self._latest = JobCommand(kind, status.runpod_id)
            threading.Thread(target=self._run, args=(self._latest,), daemon=True).start()

    def latest(self, status: Status) -> JobCommand | None:
        """Return the latest command, if it still says something about a job with this status."""
        command = self._latest
        if command is None or command.runpod_id != status.runpod_id:
            return None
        if not command.is_stop:
            return command if status.kept_pods and status.has_ended else None
        return command if status.state == "stopping" or (command.is_running and not status.has_ended) else None

    def apply_to(self, status: Status) -> Status:
        """Show a job as stopping from the click on, even before its record says so."""
        command = self.latest(status)
        return replace(status, state="stopping") if command and command.is_stop else status

    def _run(self, command: JobCommand) -> None:
        try:
            with contextlib.closing(self._open_job()) as job:
                _carry_out(command, job)
        except Exception as error:
            command.error = error_message(error)
        finally:
            command.is_running = False


def _carry_out(command: JobCommand, job: Job) -> None:
    if command.kind == "stop":
        job.cancel()
    elif command.kind == "interrupt":
        job.interrupt()
    elif command.kind == "recover":
        job.recover(lambda message: setattr(command, "note", message))
    elif job.status.has_ended:  # Another tab may have resumed it, and a forced cancel would end that run too.
        job.cancel(force=True)
