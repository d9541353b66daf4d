"""What a client and its pod tell each other. The two may be of different releases."""

import json
import math
from typing import Annotated, Any

from pydantic import BaseModel, Field

from lorapod.formats.records import RESUME, VersionedRecord

VARIABLE = "LORAPOD_POD_ORDER"
COMMAND = "python -m lorapod.pod"
NAME_PREFIX = "lorapod-"
_PROGRESS = "lorapod-progress "  # starts a line of the pod's log


class PodOrder(VersionedRecord):
    """In the pod's environment, so that its limits hold even if the store cannot be read."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]
    model: str
    run: str  # this pod's part of the job, and the id under which its attempts are stored
    store: str
    created: float
    ends: float | None = None
    idle_seconds: float = 1800
    usd_per_hour: float = 0
    usd_outside: float = 0  # that earlier pods cost beyond their attempts
    start_command: str | None = None
    keeps_disk: bool = False  # it has a volume of its own, which outlasts a stop

    @property
    def pod_name(self) -> str:
        return f"{NAME_PREFIX}{self.name[:40]}-{self.run}"

    @property
    def request_key(self) -> str:
        return f"{RESUME}/pod-{self.run}-request.json"

    @property
    def outcome_key(self) -> str:
        return f"{RESUME}/pod-{self.run}-outcome.json"

    @property
    def stop_key(self) -> str:
        """Once it exists, the pod saves and ends."""
        return f"{RESUME}/pod-{self.run}-stop"

    def seconds_left(self, now: float) -> float:
        return math.inf if self.ends is None else self.ends - now


class PodRequest(VersionedRecord):
    input: dict[str, Any]


class PodOutcome(VersionedRecord):
    """Written last: once it exists, the pod has nothing left to lose."""

    result: dict[str, Any] | None = None  # without links
    reason: str | None = None  # with no result: a stop_reason, or None if the job's process died
    ended: float


class _Progress(BaseModel):
    progress: dict[str, Any] | None


def progress_line(progress: dict[str, Any] | None) -> str:
    return _PROGRESS + json.dumps({"progress": progress})


def read_progress(line: str) -> dict[str, Any] | None:
    """None for another line, and empty if the pod is up but its job has not begun."""
    try:
        found = line.startswith(_PROGRESS) and _Progress.model_validate_json(line.removeprefix(_PROGRESS))
    except ValueError:
        return None
    return found.progress or {} if found else None
