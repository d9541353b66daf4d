"""The messages between a client and its pod. The two may run different releases of lorapod."""

import json
import math
from typing import Annotated, Any

from pydantic import BaseModel, Field

from lorapod.formats.records import RESUME_FOLDER, VersionedRecord

VARIABLE = "LORAPOD_POD_ORDER"  # holds a PodOrder as JSON
COMMAND = "python -m lorapod.pod"  # what the pod runs
_NAME_PREFIX = "lorapod-"
_PROGRESS_PREFIX = "lorapod-progress "  # marks a progress line in the pod's log


class PodOrder(VersionedRecord):
    """A pod's job and limits. It is passed in the environment, so the limits hold even if the store is unreadable."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]
    model: str
    run: str  # the id of this pod's run of the job, under which its attempts are stored
    store: str
    created: float  # a Unix time
    ends: float | None = None  # the Unix time at which the pod must end
    idle_seconds: float = 1800
    usd_per_hour: float = 0
    usd_outside: float = 0  # what earlier pods of this job cost beyond their recorded attempts
    start_command: str | None = None
    keeps_disk: bool = False  # whether the pod has a volume of its own, which survives a stop

    @property
    def pod_name(self) -> str:
        return f"{_NAME_PREFIX}{self.name[:40]}-{self.run}"

    @property
    def request_key(self) -> str:
        return f"{RESUME_FOLDER}/pod-{self.run}-request.json"

    @property
    def outcome_key(self) -> str:
        return f"{RESUME_FOLDER}/pod-{self.run}-outcome.json"

    @property
    def stop_key(self) -> str:
        """The key of the file that tells the pod to save and end."""
        return f"{RESUME_FOLDER}/pod-{self.run}-stop"

    def seconds_left(self, now: float) -> float:
        if self.ends is None:
            return math.inf
        return self.ends - now


class PodRequest(VersionedRecord):
    """The request, which the client puts in the store for the pod to read."""

    input: dict[str, Any]


class PodOutcome(VersionedRecord):
    """How the pod's job ended. It is stored last, so once it exists the pod can be removed without loss."""

    result: dict[str, Any] | None = None  # without links
    reason: str | None = None  # if there is no result: a stop_reason, or None if the job's process died
    ended: float  # a Unix time


class _ProgressLine(BaseModel):
    progress: dict[str, Any] | None


def progress_line(progress: dict[str, Any] | None) -> str:
    """Format a job's progress as a line for the pod's log, where the client reads it."""
    return _PROGRESS_PREFIX + json.dumps({"progress": progress})


def read_progress(line: str) -> dict[str, Any] | None:
    """Return the progress in a line of the pod's log, or None if it is any other line.

    The progress is empty if the pod is running but its job has not begun.
    """
    if not line.startswith(_PROGRESS_PREFIX):
        return None
    try:
        parsed = _ProgressLine.model_validate_json(line.removeprefix(_PROGRESS_PREFIX))
    except ValueError:
        return None
    return parsed.progress or {}
