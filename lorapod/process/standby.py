"""A trainer that is started before its job is ready, so that its imports cost the job nothing.

It waits for one line on its standard input: its arguments, as a JSON list.
"""

import json
import os
import select
import sys
from collections.abc import Sequence

from lorapod.core.settings import Settings
from lorapod.process.subtask import tune_hub
from lorapod.process.supervisor import Child

FLAG = "--standby"
# By the time of its job every file is on disk, so no library has a reason to wait on the Hub.
_ENV = {"HF_HUB_OFFLINE": "1"}


class Standby:
    """Outlives a job. Each trainer still runs just one, so its exit is what frees the VRAM."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._started_with: object = None

    def prepare(self, settings: Settings) -> None:
        """One that has died, or would not start as it would now, is replaced."""
        script = settings.ai_toolkit_dir / "run.py"
        if not (settings.own_trainer and script.is_file()):
            return
        tune_hub()
        now = (script, script.stat().st_mtime_ns, dict(os.environ), os.path.realpath(os.curdir))
        if not (self._child and self._child.is_alive and self._started_with == now):
            self.close()
            self._child, self._started_with = Child([sys.executable, str(script), FLAG], env=_ENV), now

    def take(self, settings: Settings, arguments: Sequence[str]) -> Child:
        self.prepare(settings)
        child, self._child = self._child, None
        assert child is not None
        child.tell(json.dumps(list(arguments)))
        return child

    def rest(self, settings: Settings) -> None:
        """Between jobs."""
        self.prepare(settings) if settings.standby else self.close()

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()


def has_order() -> bool:
    return bool(select.select([sys.stdin], [], [], 0)[0])


def await_order() -> list[str]:
    """The trainer's end. It exits if the worker has no job for it."""
    return list(json.loads(sys.stdin.readline() or sys.exit(0)))
