"""The messages between a client and its pod. The two may run different releases of lorapod."""

import json
import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from lorapod.bootstrap import first_stage
from lorapod.formats.records import RESUME_FOLDER, StoredSave, VersionedRecord

VARIABLE = "LORAPOD_POD_ORDER"  # holds a PodOrder as JSON
COMMAND = "python -m lorapod.pod"  # what a pod with the user's own image runs
# A pod's cost stays under its cap, because both of these come before the cap is used up.
JOB_ENDS_BEFORE_CAP_SECONDS = first_stage.JOB_ENDS_BEFORE_CAP_SECONDS
POD_ENDS_BEFORE_CAP_SECONDS = 45
_NAME_PREFIX = "lorapod-"
_PROGRESS_PREFIX = first_stage.PROGRESS_PREFIX

JobAction = Literal["train", "generate"]  # the actions that a client starts as a job


class PodOrder(VersionedRecord):
    """A pod's job and limits. It is passed in the environment, so the limits hold even if the store is unreadable."""

    format: int = 2
    action: JobAction = "train"
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]
    model: str
    run: str  # the id of this pod's run of the job, under which its attempts are stored
    store: str
    # These two are Unix times on the client's clock. The pod's clock may differ, so it uses only their difference.
    created: float
    ends: float | None = None  # when the pod must end
    idle_seconds: float = 1800
    usd_per_hour: float = 0
    usd_outside: float = 0  # what earlier pods of this job cost beyond their recorded attempts
    usd_left: float | None = None  # what this pod may cost
    start_command: str | None = None
    keeps_disk: bool = False  # whether the job's output folder is the pod's alone, and survives a stop
    volume_gb: int = 0  # the size of the pod's own volume
    uses_network_volume: bool = False  # whether the output folder is on a network volume instead
    output_path: str | None = None  # the request's, if the pod's own volume holds it
    from_step: int = 0  # the step of the job's newest save in the store
    code_sha256: str | None = None  # of the code that the pod fetches, if it starts from the stock image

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

    @property
    def recover_key(self) -> str:
        """The key of the file that tells a restarted pod to upload its saves, and not to train."""
        return f"{RESUME_FOLDER}/pod-{self.run}-recover"

    @property
    def recovered_folder(self) -> str:
        """The folder for those saves. It is this pod's alone, since another job may own the name by then."""
        return f"recovered/{self.run}/"

    @property
    def recovered_key(self) -> str:
        return f"{self.recovered_folder}save.json"

    @property
    def recovery_warning(self) -> str:
        """The warning for a result whose own LoRAs were stored in time, unlike some earlier ones."""
        return f"The pod has since stored the earlier LoRAs that were missing, in {self.name}/{self.recovered_folder}."

    @property
    def limit_seconds(self) -> float:
        """The age at which the pod must end its job."""
        if self.ends is None:
            return math.inf
        return self.ends - self.created

    @property
    def cap_seconds(self) -> float:
        """The age at which the pod has used up the job's cap."""
        if self.usd_left is None or not self.usd_per_hour:
            return math.inf
        return 3600 * self.usd_left / self.usd_per_hour


class PodRequest(VersionedRecord):
    """The request, which the client puts in the store for the pod to read."""

    input: dict[str, Any]


class PodOutcome(VersionedRecord):
    """How the pod's job ended. It is stored last, so once it exists the pod can be removed without loss."""

    result: dict[str, Any] | None = None  # without links
    reason: str | None = None  # if there is no result: a stop_reason, or None if the job's process died
    ended: float  # the order's `created`, plus the pod's age


class RecoveredSave(VersionedRecord):
    """The newest save that a pod has uploaded in its job's place. Its files are in the order's `recovered_folder`."""

    save: StoredSave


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
