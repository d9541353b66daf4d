"""Running a command in a process group that outlives neither its job nor the worker."""

import asyncio
import collections
import contextlib
import logging
import math
import os
import signal
import subprocess
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from lorapod.core import errors
from lorapod.core.cancellation import uninterrupted
from lorapod.core.errors import Code, JobError
from lorapod.formats import events
from lorapod.process.log_lines import LogLines

log = logging.getLogger(__name__)
GRACE_SECONDS = 20.0
_DEATH_SECONDS = 30.0
_DRAIN_SECONDS = 2.0
# Leads the group and reads a pipe that only the worker holds. However the worker dies, the pipe closes
# and the whole group is killed, grandchildren too, whether or not the trainer is ours.
_GUARD = ["/bin/sh", "-c", 'trap "" TERM INT HUP; echo; read _; kill -s KILL 0']
_inputs: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()  # our ends of children's standard input


def _let_go() -> None:
    """A fork of the worker, such as the SDK's heartbeat, would keep a child from ever reading to the end."""
    for pipe in list(_inputs):
        pipe.close()


os.register_at_fork(after_in_child=_let_go)


@dataclass(frozen=True)
class ProcessExit:
    returncode: int
    stopped: bool  # we asked it to
    tail: list[str]

    def error(self, what: str, code: Code = "trainer") -> JobError:
        """The cause, for a process that died without reporting one."""
        text = "\n".join(self.tail)
        if self.returncode == -signal.SIGKILL:
            return JobError("out_of_memory", f"{what} was killed by the kernel (SIGKILL). {errors.OUT_OF_RAM}")
        if "CUDA out of memory" in text or "OutOfMemoryError" in text:
            return errors.gpu_out_of_memory()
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
) -> ProcessExit:
    return await Child(command, env=env, cwd=cwd).run(on_event=on_event, stop=stop, overdue=overdue)


class Child:
    """A started command. It needs no event loop until it is run, and what it writes until then waits in its pipes."""

    def __init__(
        self, command: Sequence[str], *, env: Mapping[str, str] | None = None, cwd: Path | None = None
    ) -> None:
        with contextlib.ExitStack() as stack:
            self._guard = stack.enter_context(
                subprocess.Popen(_GUARD, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
            )
            assert self._guard.stdout is not None
            self._guard.stdout.readline()  # its traps are set
            self._output, self._channel = (stack.enter_context(contextlib.closing(_Pipe())) for _ in range(2))
            own = {"PYTHONUNBUFFERED": "1", events.DESCRIPTOR_VARIABLE: str(self._channel.inlet)}
            try:
                self._process = subprocess.Popen(
                    command,
                    cwd=cwd,
                    env={**os.environ, **(env or {}), **own},
                    stdin=subprocess.PIPE,
                    stdout=self._output.inlet,
                    stderr=self._output.inlet,
                    pass_fds=[self._channel.inlet],
                    process_group=self._guard.pid,
                )
            finally:
                os.close(self._output.inlet)
                os.close(self._channel.inlet)
            self._stack = stack.pop_all()
        _inputs.update(filter(None, (self._guard.stdin, self._process.stdin)))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def tell(self, text: str = "") -> None:
        """All of its standard input."""
        stdin = self._process.stdin
        if stdin and not stdin.closed:
            with contextlib.suppress(BrokenPipeError), stdin:
                stdin.write(text.encode())

    async def run(
        self, *, on_event: events.Emit, stop: asyncio.Event, overdue: Callable[[], bool] | None = None
    ) -> ProcessExit:
        """To the end, or until `stop` is set or the task is cancelled. The group is gone on return.

        A process that was asked to stop is killed once `overdue` says so, or else after GRACE_SECONDS.
        """
        tail: collections.deque[str] = collections.deque(maxlen=40)

        def write(line: str) -> None:
            tail.append(line)
            log.info("%s", line)

        lines, process = LogLines(write), self._process
        with self._stack:
            self.tell()
            self._output.listen(lines.feed)
            self._channel.listen(_EventLines(on_event).feed)
            try:
                while self.is_alive and not stop.is_set():
                    await asyncio.sleep(0.05)
            finally:
                stopped, pipes = self.is_alive, [self._output, self._channel]
                await uninterrupted(_end_group(self._guard, process, pipes, overdue if stop.is_set() else None))
                lines.close()
        return ProcessExit(-signal.SIGKILL if process.returncode is None else process.returncode, stopped, list(tail))

    def close(self) -> None:
        """In place of running it."""
        with self._stack, contextlib.suppress(subprocess.TimeoutExpired):
            _signal(self._guard.pid, signal.SIGKILL)
            self.tell()
            self._process.wait(1)


class _Pipe:
    """Hands what a child writes to `feed`, on the event loop."""

    def __init__(self) -> None:
        self._outlet, self.inlet = os.pipe()
        self.ended = False
        self._loop: asyncio.AbstractEventLoop | None = None

    def listen(self, feed: Callable[[bytes], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._outlet, self._read, feed)

    def _read(self, feed: Callable[[bytes], None]) -> None:
        if data := os.read(self._outlet, 2**16):
            feed(data)
        else:
            self.close()

    def close(self) -> None:
        if not self.ended:
            self.ended = True
            if self._loop:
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
