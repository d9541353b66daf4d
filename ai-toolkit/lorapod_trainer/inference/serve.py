"""The generating process's loop. `lorapod/process/generator.py` is the worker's side."""

import gc
import logging
import signal
import sys

from lorapod.core.errors import JobError, as_job_error
from lorapod.formats import events
from lorapod.formats.generation import GenerationTask
from lorapod.hardware.machine import usable_cores
from lorapod.process.generator import survives
from lorapod_trainer.inference.engine import Engine
from lorapod_trainer.runtime import devices
from lorapod_trainer.runtime.reporter import Reporter

log = logging.getLogger(__name__)


def serve(reporter: Reporter) -> int:
    """Run the tasks on standard input, which all have one base, until it ends. Return the exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a half-written file is removed
    devices.use_cores(usable_cores())
    server = _Server(reporter)
    while server.run_next():
        pass
    return server.exit_code


class _Server:
    def __init__(self, reporter: Reporter) -> None:
        self.exit_code = 0
        self._reporter = reporter
        self._engine: Engine | None = None

    def run_next(self) -> bool:
        """Wait for a task and run it. Return whether another may follow."""
        line = sys.stdin.readline()
        if not line:
            return False
        failure = self._run(line)
        if failure is None:
            self._reporter.emit(events.TaskDone(result="null"))
            return True
        gc.collect()  # a traceback's frames, which hold the task's tensors, may be in a cycle
        self._reporter.fail(failure)
        if not survives(failure):
            self.exit_code = 1
        return survives(failure)

    def _run(self, line: str) -> JobError | None:
        """Run a task. Return its error, without the traceback."""
        try:
            with devices.naming_memory_errors():
                task = GenerationTask.from_line(line)
                self._engine = self._engine or Engine(task.base, self._reporter)
                self._engine.run(task)
        except Exception as error:
            if not isinstance(error, JobError) or error.__cause__:
                log.exception("Generating failed")
            return events.Failed.of(as_job_error(error)).as_error()
        return None
