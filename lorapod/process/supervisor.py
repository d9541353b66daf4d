"""Running a command in a process group that outlives neither its job nor the worker."""

import asyncio
import collections
import contextlib
import logging
import math
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from lorapod.core import errors
from lorapod.core.cancellation import run_uninterrupted
from lorapod.core.errors import ErrorCode, JobError
from lorapod.core.units import format_duration
from lorapod.formats import events
from lorapod.process.log_lines import LogLines
from lorapod.process.stalls import StallLimit, StallTimer, measure_usage

log = logging.getLogger(__name__)
GRACE_SECONDS = 20.0  # between SIGTERM and SIGKILL
_EXCHANGE_GRACE_SECONDS = 2.0  # the same in an exchange, whose process has nothing to save
_KILL_WAIT_SECONDS = 30.0  # for the processes to disappear after SIGKILL
_DRAIN_SECONDS = 2.0  # for their last output to be read
_TAIL_LINES = 40
_NO_STALL_LIMIT = StallLimit(seconds=0)
_MAX_EVENT_BYTES = 2**20
_KILLED = -9  # the return code after SIGKILL, a name that Windows lacks
# The guard leads the process group, and reads a pipe that only the worker holds. However the worker dies, the pipe
# closes and the guard kills the whole group, grandchildren too. This needs no help from the command that is run.
_GUARD_COMMAND = ["/bin/sh", "-c", 'trap "" TERM INT HUP; echo; read _; kill -s KILL 0']
_stdin_pipes: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()  # the worker's ends of its children's standard input


def _close_stdin_pipes() -> None:
    """Close the pipes that a fork of the worker, such as the SDK's heartbeat, has inherited.

    While the fork held them open, no guard or child would ever see the end of its input.
    """
    for pipe in list(_stdin_pipes):
        pipe.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_stdin_pipes)


@dataclass(frozen=True)
class ProcessExit:
    """How a child process ended."""

    returncode: int
    stopped: bool  # whether the worker asked it to stop
    tail: list[str]  # its last lines of output
    stalled_seconds: float | None = None  # if it was killed for making no progress: for how long it had made none

    def error(self, what: str, code: ErrorCode = "trainer") -> JobError:
        """Work out the error of a process that died without reporting one. `what` names it in the message."""
        output = "\n".join(self.tail)
        last_output = " | ".join(self.tail[-5:]) or "none"
        if self.stalled_seconds is not None:
            return JobError(
                code,
                f"{what} stalled: it made almost no progress for {format_duration(self.stalled_seconds)}, and was "
                "killed. Send the job again. If the work is really this slow, raise the worker's "
                f"LORAPOD_STALL_SECONDS. Last output: {last_output}",
            )
        if self.returncode == _KILLED:
            return JobError(
                "out_of_memory", f"{what} was killed by the kernel (SIGKILL). {errors.out_of_ram_message()}"
            )
        if "CUDA out of memory" in output or "OutOfMemoryError" in output:
            return errors.gpu_out_of_memory()
        if errors.mentions_full_disk(output):
            return JobError("disk_full", errors.DISK_FULL)
        if self.returncode < 0:
            ending = f"was ended by signal {-self.returncode}"
        elif self.returncode == 0:
            ending = "exited with code 0 and no result"
        else:
            ending = f"exited with code {self.returncode}"
        return JobError(code, f"{what} {ending}. See the worker's log for details. Last output: {last_output}")


async def supervise(
    command: Sequence[str],
    *,
    on_event: events.Emit,
    stop: asyncio.Event,
    env: Mapping[str, str] | None = None,
    input_text: str = "",
    stall_limit: StallLimit = _NO_STALL_LIMIT,
) -> ProcessExit:
    """Start a command and run it to its end, as `ChildProcess.run` describes."""
    child = ChildProcess(command, env=env)
    return await child.run(on_event=on_event, stop=stop, input_text=input_text, stall_limit=stall_limit)


class ChildProcess:
    """A command that has been started in a process group of its own.

    It needs no event loop until `run` is called. What it writes until then waits in its pipes.
    """

    def __init__(
        self, command: Sequence[str], *, env: Mapping[str, str] | None = None, cwd: Path | None = None
    ) -> None:
        with contextlib.ExitStack() as stack:
            self._guard = stack.enter_context(
                subprocess.Popen(_GUARD_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
            )
            assert self._guard.stdout is not None
            self._guard.stdout.readline()  # the guard prints a line once it ignores signals
            self._output_pipe = stack.enter_context(contextlib.closing(_Pipe()))
            self._event_pipe = stack.enter_context(contextlib.closing(_Pipe()))
            required_env = {"PYTHONUNBUFFERED": "1", events.DESCRIPTOR_VARIABLE: str(self._event_pipe.write_end)}
            try:
                self._process = subprocess.Popen(
                    command,
                    cwd=cwd,
                    env={**os.environ, **(env or {}), **required_env},
                    stdin=subprocess.PIPE,
                    stdout=self._output_pipe.write_end,
                    stderr=self._output_pipe.write_end,
                    pass_fds=[self._event_pipe.write_end],
                    process_group=self._guard.pid,
                )
            finally:
                os.close(self._output_pipe.write_end)
                os.close(self._event_pipe.write_end)
            assert self._process.stdin is not None
            self._input_pipe = stack.enter_context(self._process.stdin)
            self._resources = stack.pop_all()
        _stdin_pipes.update(filter(None, (self._guard.stdin, self._input_pipe)))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send_input(self, text: str = "", *, is_last: bool = True) -> None:
        """Write a short `text` to the process's standard input. If it `is_last`, later calls do nothing."""
        if self._input_pipe.closed:
            return
        with contextlib.suppress(BrokenPipeError):
            os.write(self._input_pipe.fileno(), text.encode())
        if is_last:
            self._input_pipe.close()

    async def run(
        self,
        *,
        on_event: events.Emit,
        stop: asyncio.Event,
        overdue: Callable[[], bool] | None = None,
        input_text: str = "",
        stall_limit: StallLimit = _NO_STALL_LIMIT,
    ) -> ProcessExit:
        """Log the process's output and pass on its events, until it exits, `stop` is set or this task is cancelled.

        In every case the whole process group is gone on return. It gets SIGTERM first, and SIGKILL after
        GRACE_SECONDS. If `stop` is set and `overdue` is given, SIGKILL comes when `overdue()` is true instead.
        A process that exceeds `stall_limit` gets SIGKILL at once.

        `input_text` goes to the process's standard input, unless `send_input` has been called. It may be of any length.
        """
        output = ChildOutput(self._process.pid, on_event, stall_limit)

        def must_end() -> bool:
            return stop.is_set() or output.timer.has_expired()

        stalled_seconds = None
        with self._resources:
            self._output_pipe.listen(output.feed_text)
            self._event_pipe.listen(output.feed_events)
            try:
                # After a stop the input stays open, so that the process does not take a part of it for all.
                if await self._stream_input(input_text, must_end):
                    self._input_pipe.close()
                while self.is_alive and not must_end():
                    await asyncio.sleep(0.05)
                if self.is_alive and not stop.is_set():
                    stalled_seconds = output.timer.silent_seconds
                    self._signal_group(signal.SIGKILL)
            finally:
                stopped = self.is_alive and stalled_seconds is None
                if not stop.is_set():
                    overdue = None
                await run_uninterrupted(self._end_group(overdue))
                output.close()
        return ProcessExit(self._returncode, stopped, list(output.tail), stalled_seconds)

    async def exchange(
        self, line: str, *, receive: Callable[[events.Event], bool], stop: asyncio.Event, stall_limit: StallLimit
    ) -> ProcessExit | None:
        """Send a line to a process that serves many, log its output, and pass its events to `receive`.

        Return None as soon as `receive` returns True. The process then lives on, and nothing watches it until the next
        exchange. In every other case the whole process group is gone, as after `run`.
        """
        arrived: asyncio.Queue[events.Event] = asyncio.Queue()
        output = ChildOutput(self._process.pid, arrived.put_nowait, stall_limit)

        def must_end() -> bool:
            return stop.is_set() or output.timer.has_expired()

        is_answered = False
        stalled_seconds = None
        self._output_pipe.listen(output.feed_text)
        self._event_pipe.listen(output.feed_events)
        try:
            await self._stream_input(line + "\n", must_end)
            while not is_answered and self.is_alive and not must_end():
                event = await _next_within(arrived, 0.05)
                is_answered = event is not None and receive(event)
            if not is_answered and self.is_alive and not stop.is_set():
                stalled_seconds = output.timer.silent_seconds
        finally:
            if is_answered:
                self._output_pipe.stop_listening()
                self._event_pipe.stop_listening()
            else:
                clock = asyncio.get_running_loop().time
                kill_at = clock() + _EXCHANGE_GRACE_SECONDS
                with self._resources:
                    await run_uninterrupted(self._end_group(lambda: clock() >= kill_at))
            output.close()
        if is_answered:
            return None
        while not arrived.empty():
            receive(arrived.get_nowait())
        return ProcessExit(self._returncode, stop.is_set(), list(output.tail), stalled_seconds)

    async def kill(self) -> None:
        """Kill a process between its exchanges, and wait until it is gone and its memory is free."""
        if self._input_pipe.closed:  # it has been ended already, and its group's id may belong to another
            return
        with self._resources:
            self._signal_group(signal.SIGKILL)
            await run_uninterrupted(_wait_until(self._is_group_gone, _KILL_WAIT_SECONDS))
            self._reap_orphans()

    def close(self) -> None:
        """Kill a process that is not going to be run, and release its pipes."""
        with self._resources, contextlib.suppress(subprocess.TimeoutExpired):
            self._signal_group(signal.SIGKILL)
            self._process.wait(1)

    @property
    def _returncode(self) -> int:
        returncode = self._process.returncode
        return _KILLED if returncode is None else returncode  # the kernel may not have removed a killed one yet

    def _is_group_gone(self) -> bool:
        return not self.is_alive and self._guard.poll() is not None

    async def _stream_input(self, text: str, must_end: Callable[[], bool]) -> bool:
        """Write `text` to the process's standard input without blocking the event loop. Return False after a stop."""
        if self._input_pipe.closed:
            return True
        descriptor = self._input_pipe.fileno()
        os.set_blocking(descriptor, False)
        unsent = memoryview(text.encode())
        while unsent and self.is_alive:
            if must_end():
                return False
            try:
                written = os.write(descriptor, unsent)
            except BlockingIOError:
                await asyncio.sleep(0.01)
            except BrokenPipeError:
                break
            else:
                unsent = unsent[written:]
        return True

    async def _end_group(self, overdue: Callable[[], bool] | None) -> None:
        """Send SIGTERM, which lets a trainer save. Then kill whatever is left, and read the last output."""
        self._signal_group(signal.SIGTERM)
        if overdue:
            await _wait_until(lambda: not self.is_alive or overdue(), math.inf)
        else:
            await _wait_until(lambda: not self.is_alive, GRACE_SECONDS)
        self._signal_group(signal.SIGKILL)
        await _wait_until(self._is_group_gone, _KILL_WAIT_SECONDS)
        await _wait_until(lambda: self._output_pipe.is_closed and self._event_pipe.is_closed, _DRAIN_SECONDS)
        self._reap_orphans()

    def _signal_group(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, number)

    def _reap_orphans(self) -> None:
        """Collect the group's dead orphans, which the worker inherits when it is a container's first process."""
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, _ = os.waitpid(-self._guard.pid, os.WNOHANG)
                if pid == 0:
                    return


class _Pipe:
    """A pipe that a child process writes to and the event loop reads."""

    def __init__(self) -> None:
        self._read_end, self.write_end = os.pipe()
        self.is_closed = False
        self._loop: asyncio.AbstractEventLoop | None = None

    def listen(self, feed: Callable[[bytes], None]) -> None:
        """Pass everything that arrives to `feed`. The pipe closes itself when the last writer has gone."""
        if not self.is_closed:
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._read_end, self._read, feed)

    def stop_listening(self) -> None:
        if self._loop:
            self._loop.remove_reader(self._read_end)
            self._loop = None

    def _read(self, feed: Callable[[bytes], None]) -> None:
        data = os.read(self._read_end, 2**16)
        if data:
            feed(data)
        else:
            self.close()

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self.stop_listening()
        os.close(self._read_end)


class ChildOutput:
    """A reader of a process's text and events, which may arrive in any pieces.

    It logs the text, passes each event to `on_event`, and restarts its stall `timer` when either shows progress.
    """

    def __init__(self, pid: int, on_event: events.Emit, stall_limit: StallLimit) -> None:
        self.tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self.timer = StallTimer(stall_limit, lambda: measure_usage([pid, *stall_limit.helper_pids]))
        self._on_event = on_event
        self._lines = LogLines(self._log_line)
        self._unfinished_event = b""

    def feed_text(self, data: bytes) -> None:
        self.timer.note_output()
        self._lines.feed(data)

    def feed_events(self, data: bytes) -> None:
        buffer = self._unfinished_event[-_MAX_EVENT_BYTES:] + data
        *lines, self._unfinished_event = buffer.split(b"\n")
        for line in lines:
            try:
                event = events.parse_event(line)
            except ValueError:
                log.warning("Ignored a line that is not an event (%d bytes)", len(line))
                continue
            self.timer.add(event)
            if not isinstance(event, events.Working):
                self._on_event(event)

    def close(self) -> None:
        """Log the last line, even if it has no line ending."""
        self._lines.close()

    def _log_line(self, line: str) -> None:
        self.tail.append(line)
        log.info("%s", line)


async def _next_within(queue: asyncio.Queue[events.Event], seconds: float) -> events.Event | None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await queue.get()
    return None


async def _wait_until(is_done: Callable[[], bool], seconds: float) -> None:
    """Wait until `is_done()` is true, but for no longer than `seconds`."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not is_done() and loop.time() < deadline:
        await asyncio.sleep(0.01)
