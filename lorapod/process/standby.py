"""A trainer that is started before its job is ready, so that the job does not wait for its imports.

The trainer waits for one line on its standard input, which holds its arguments as a JSON list.
"""

import json
import os
import select
import sys
from collections.abc import Sequence

from lorapod.bootstrap.trainer import is_installed
from lorapod.core.settings import Settings
from lorapod.hub.environment import configure_hub
from lorapod.process.installation import trainer_python
from lorapod.process.supervisor import ChildProcess

FLAG = "--standby"
# Every file is on disk by the time the job arrives, so no library has a reason to wait for the Hub.
_TRAINER_ENV = {"HF_HUB_OFFLINE": "1"}


class Standby:
    """The worker's holder of the next trainer process.

    It lives across jobs. Each trainer process still runs only one job, because its exit is what frees the VRAM.
    """

    def __init__(self) -> None:
        self._trainer: ChildProcess | None = None
        self._start_conditions: object = None

    def prepare(self, settings: Settings) -> None:
        """Make sure that a trainer is waiting.

        This does nothing for an upstream trainer, which cannot wait, or before the trainer is installed.
        A waiting trainer is replaced if it has died, or if its script, environment or working folder has changed.
        """
        script = settings.ai_toolkit_dir / "run.py"
        if not (settings.uses_builtin_trainer and script.is_file() and is_installed()):
            return
        configure_hub()
        conditions = (script, script.stat().st_mtime_ns, dict(os.environ), os.path.realpath(os.curdir))
        if self._trainer and self._trainer.is_alive and self._start_conditions == conditions:
            return
        self.close()
        self._trainer = ChildProcess([*trainer_python(), str(script), FLAG], env=_TRAINER_ENV)
        self._start_conditions = conditions

    def take(self, settings: Settings, arguments: Sequence[str], *, keeps_input: bool = False) -> ChildProcess:
        """Send a job's arguments to the waiting trainer, and hand that process over to the caller.

        With `keeps_input`, its standard input stays open for more lines.
        """
        trainer_python()  # raises if the environment has been removed
        self.prepare(settings)
        trainer = self._trainer
        assert trainer is not None
        self._trainer = None
        trainer.send_input(json.dumps(list(arguments)) + "\n", is_last=not keeps_input)
        return trainer

    def prepare_for_next_job(self, settings: Settings) -> None:
        """Get ready for the time between jobs: keep a trainer waiting if the settings ask for one, or else none."""
        if settings.standby:
            self.prepare(settings)
        else:
            self.close()

    def close(self) -> None:
        """Kill the waiting trainer, if there is one."""
        trainer = self._trainer
        self._trainer = None
        if trainer:
            trainer.close()


def has_arguments() -> bool:
    """Return whether the worker has sent the arguments, or closed the input. The trainer calls this."""
    readable, _, _ = select.select([sys.stdin], [], [], 0)
    return bool(readable)


def wait_for_arguments() -> list[str]:
    """Wait for the worker to send the arguments, and exit if it has no job to send. The trainer calls this."""
    line = sys.stdin.readline()
    if not line:
        sys.exit(0)
    return list(json.loads(line))
