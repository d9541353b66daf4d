"""The trainer's end of a tracker's process. Only its threads ever wait on a pipe."""

import contextlib
import logging
import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Self

from lorapod.core.redact import Redactor
from lorapod.formats import events
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.tracking.protocol import End, Point, Reply, TrackerTask

log = logging.getLogger(__name__)
_DEATH_SECONDS = 2.0
_SCRATCH = "lorapod-tracking-"
_LABELS = {"wandb": "Weights & Biases", "tensorboard": "TensorBoard"}
_FIXES = {
    "wandb": "Check WANDB_API_KEY, logging.project_name and the network, or set logging.use_wandb to false.",
    "tensorboard": "Check that log_dir can be written, or remove it.",
}


class Feed:
    """Whatever goes wrong is one warning. The process stays in the trainer's group, and so within the worker's kill."""

    def __init__(self, order: TrackerTask, reporter: Reporter) -> None:
        self._tracker, self._reporter = order.tracker, reporter
        self._waiting: queue.SimpleQueue[TrackerTask | Point | End | None] = queue.SimpleQueue()
        self._waiting.put(order)
        self._over = threading.Event()  # it has ended, or has been given up
        self._warned = threading.Lock()
        self._stack = contextlib.ExitStack()
        self._seconds = self._deadline = 0.0
        self.saw_stop = False  # the group has had a signal

    def __enter__(self) -> Self:
        try:
            self._start()
        except (OSError, RuntimeError) as error:
            self._give_up(f"its process did not start: {error}", "Check the worker's memory and disk.")
        return self

    def send(self, point: Point) -> None:
        if not self._over.is_set():
            self._waiting.put(point)

    def end(self, end: End, seconds: float) -> None:
        """Leaving the block then waits for at most `seconds` from now."""
        self._waiting.put(end)
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if not self._over.wait(max(0, self._deadline - time.monotonic())):
                self._give_up(
                    f"it had not finished {self._seconds:g} s after training",
                    f"If more than the last points are missing: {_FIXES[self._tracker]}",
                )

    def _start(self) -> None:
        _remove_abandoned()
        scratch = tempfile.mkdtemp(prefix=f"{_SCRATCH}{os.getpid()}-")
        self._stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *sys.path]))  # run.py's is not installed
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.child"],
            env={**os.environ, "PYTHONPATH": paths, "TMPDIR": scratch},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._stack.callback(self._waiting.put, None)
        threading.Thread(target=self._write, args=(process.stdin,), daemon=True).start()
        reader = threading.Thread(target=self._read, args=(process,), daemon=True)
        reader.start()
        # W&B's own service is in a session of its own, and follows its parent. It holds the pipe until then.
        self._stack.callback(reader.join, _DEATH_SECONDS)
        self._stack.callback(process.kill)

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while message := self._waiting.get():
                pickle.dump(message, pipe)
                pipe.flush()

    def _read(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout is not None
        last = "none"
        with process.stdout:
            for line in process.stdout:
                try:
                    self._hear(Reply.model_validate_json(line))
                except ValueError:
                    last = line.decode(errors="replace").strip() or last
        if code := process.wait():
            how = f"died of signal {-code}" if code < 0 else f"exited with code {code}"
            self._give_up(f"its process {how} (last output: {last})", _FIXES[self._tracker])
        self._over.set()

    def _hear(self, reply: Reply) -> None:
        match reply.kind:
            case "place":
                log.info("%s: %s", _LABELS[self._tracker], reply.text)
                if reply.text.startswith("https://"):
                    self._reporter.emit(events.Tracked(url=reply.text))
            case "signal":
                self.saw_stop = True
            case "missing":
                self._give_up(reply.text, f"Install it with: pip install 'lorapod[{self._tracker}]'")
            case "failure":
                self._give_up(reply.text, _FIXES[self._tracker])

    def _give_up(self, cause: str, fix: str) -> None:
        if self._warned.acquire(blocking=False):
            cause = " ".join(Redactor().text(cause).split())[:500].rstrip(".")
            self._reporter.warn(f"Tracking with {_LABELS[self._tracker]} stopped: {cause}. {fix}")
            self._over.set()


def _remove_abandoned() -> None:
    """The folders of trainers that were killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*-*"):
        with contextlib.suppress(PermissionError, ValueError, OverflowError):
            try:
                os.kill(int(folder.name.removeprefix(_SCRATCH).partition("-")[0]), 0)
            except ProcessLookupError:
                shutil.rmtree(folder, ignore_errors=True)
