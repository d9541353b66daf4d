"""Running a command in a process group that outlives neither its job nor the worker."""

import asyncio
import collections
import contextlib
import logging
import math
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lorapod import errors, events
from lorapod.errors import Code, JobError
from lorapod.process.lines import LogLines
from lorapod.process.waiting import uninterrupted

log = logging.getLogger(__name__)
GRACE_SECONDS = 20.0
_DEATH_SECONDS = 30.0
_DRAIN_SECONDS = 2.0
# Leads the group and reads a pipe that only the worker holds. However the worker dies, the pipe closes
# and the whole group is killed, grandchildren too, whether or not the trainer is ours.
_GUARD = ["/bin/sh", "-c", 'trap "" TERM INT HUP; echo; read _; kill -s KILL 0']


@dataclass(frozen=True)
class Ending:
    returncode: int
    stopped: bool  # we asked it to
    tail: list[str]

    def error(self, what: str, code: Code = "trainer") -> JobError:
        """The cause, for a process that died without reporting one."""
        text = "\n".join(self.tail)
        if self.returncode == -signal.SIGKILL:
            return JobError("out_of_memory", f"{what} was killed by the kernel (SIGKILL). {errors.OUT_OF_RAM}")
        if "CUDA out of memory" in text or "OutOfMemoryError" in text:
            return JobError("out_of_memory", errors.OUT_OF_MEMORY)
        if errors.says_disk_full(text):
            return JobError("disk_full", errors.DISK_FULL)
        how = f"died of signal {-self.returncode}" if self.returncode < 0 else f"exited with code {self.returncode}"
        how += " and no result" if self.returncode == 0 else ""
        last = " | ".join(self.tail[-5:]) or "none"
        return JobError(code, f"{what} {how}; the worker's log has the rest. Its last output: {last}")


async def supervise(
    command: Sequence[str],
    *,
    on_event: events.Emit,
    stop: asyncio.Event,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    overdue: Callable[[], bool] | None = None,
) -> Ending:
    """Run to the end, or until `stop` is set or the task is cancelled. The group is gone on return.

    A process that was asked to stop is killed once `overdue` says so, or else after GRACE_SECONDS.
    """
    tail: collections.deque[str] = collections.deque(maxlen=40)

    def write(line: str) -> None:
        tail.append(line)
        log.info("%s", line)

    lines = LogLines(write)
    with contextlib.ExitStack() as stack:
        guard = stack.enter_context(
            subprocess.Popen(_GUARD, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        )
        assert guard.stdout is not None
        guard.stdout.readline()  # its traps are set
        output = stack.enter_context(contextlib.closing(_Pipe(lines.feed)))
        channel = stack.enter_context(contextlib.closing(_Pipe(_EventLines(on_event).feed)))
        try:
            child = subprocess.Popen(
                command,
                cwd=cwd,
                env={
                    **os.environ,
                    **(env or {}),
                    "PYTHONUNBUFFERED": "1",
                    events.DESCRIPTOR_VARIABLE: str(channel.inlet),
                },
                stdin=subprocess.DEVNULL,
                stdout=output.inlet,
                stderr=output.inlet,
                pass_fds=[channel.inlet],
                process_group=guard.pid,
            )
        finally:
            os.close(output.inlet)
            os.close(channel.inlet)
        try:
            while child.poll() is None and not stop.is_set():
                await asyncio.sleep(0.05)
        finally:
            stopped = child.poll() is None
            await uninterrupted(_end_group(guard, child, [output, channel], overdue if stop.is_set() else None))
            lines.close()
    return Ending(-signal.SIGKILL if child.returncode is None else child.returncode, stopped, list(tail))


class _Pipe:
    """Hands what a child writes to `feed`, on the event loop."""

    def __init__(self, feed: Callable[[bytes], None]) -> None:
        self._feed = feed
        self._outlet, self.inlet = os.pipe()
        self.ended = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._outlet, self._read)

    def _read(self) -> None:
        if data := os.read(self._outlet, 2**16):
            self._feed(data)
        else:
            self.close()

    def close(self) -> None:
        if not self.ended:
            self.ended = True
            self._loop.remove_reader(self._outlet)
            os.close(self._outlet)


class _EventLines:
    def __init__(self, on_event: events.Emit) -> None:
        self._on_event = on_event
        self._pending = b""

    def feed(self, data: bytes) -> None:
        *lines, self._pending = (self._pending[-(2**20) :] + data).split(b"\n")
        for line in lines:
            try:
                event = events.parse_event(line)
            except ValueError:
                log.warning("Ignored a line that is not an event (%d bytes)", len(line))
            else:
                self._on_event(event)


async def _end_group(
    guard: subprocess.Popen[bytes],
    child: subprocess.Popen[bytes],
    pipes: list[_Pipe],
    overdue: Callable[[], bool] | None,
) -> None:
    """SIGTERM lets a trainer save; SIGKILL follows."""
    _signal(guard.pid, signal.SIGTERM)
    await _until(
        lambda: child.poll() is not None or bool(overdue and overdue()), math.inf if overdue else GRACE_SECONDS
    )
    _signal(guard.pid, signal.SIGKILL)
    await _until(lambda: child.poll() is not None and guard.poll() is not None, _DEATH_SECONDS)
    await _until(lambda: all(pipe.ended for pipe in pipes), _DRAIN_SECONDS)
    _reap(guard.pid)


async def _until(done: Callable[[], bool], seconds: float) -> None:
    deadline = asyncio.get_running_loop().time() + seconds
    while not done() and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.01)


def _signal(group: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _reap(group: int) -> None:
    """As a container's first process, the worker inherits the group's orphans."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
