"""The records of this computer's jobs.

Later releases must be able to read them, so no stored field may be renamed. Points in time are seconds since the epoch
on this computer's clock, and are never compared with a worker's.
"""

import math
from typing import Any, Literal

from pydantic import BaseModel

from lorapod.client.store_access import StoreAccess
from lorapod.formats import records
from lorapod.formats.pod_order import JobAction, PodOrder

State = Literal["queued", "starting", "running", "stopping", "paused", "finished", "stopped", "failed"]
Where = Literal["local", "endpoint", "pod"]
ENDED_STATES = ("finished", "stopped", "failed")


class JobRun(BaseModel):
    """One run of a job: a local process, a job in an endpoint's queue, or a pod.

    It is recorded before it is requested, so that it can be found again if the client is killed in between.
    """

    token: str  # the client's own id for the run
    sent: float  # when it was requested
    id: str | None = None  # RunPod's id for it, once RunPod's reply has arrived
    earlier: list[str] = []  # the ids of the attempts or the folders of pictures that the store had before this run
    from_step: int = 0  # the step of the newest save before this run
    heard: float | None = None  # when it last showed a sign of life
    in_doubt_since: float | None = None  # since when RunPod has not shown it as active
    told_to_stop: bool = False  # whether a stop request has been delivered
    ended: float | None = None
    fruitless: bool = False  # whether it ended without saving a new step
    usd_per_hour: float = 0
    ready: float | None = None  # when a pod was first heard, or since when a worker has had an endpoint's job
    billed_seconds: float = 0  # for a pod's restarts, or for an endpoint's workers before `ready`
    removed: float | None = None  # when a pod's billing ended, or an endpoint's job was cancelled at its cap

    # These fields are only for endpoints.
    request_digest: str | None = None  # of the `input` that was sent
    timeout: float | None = None  # RunPod's executionTimeout, in seconds
    stuck_since: float | None = None  # since when the endpoint has had only workers that do not start
    number: int = 0  # among the runs that clients have recorded in the store for this job
    share_at: float | None = None  # when to try to record it there; None once that is done
    is_adopted: bool = False  # whether another client sent it

    # The remaining fields are only for pods.
    order: PodOrder | None = None
    start_timeout: float = 0  # in seconds
    gpu: str | None = None
    ssh_command: str | None = None
    setup_error: str | None = None  # why it could not install lorapod, as its log says
    log_cursor: tuple[str, int] | None = None  # the timestamp of the last log line read, and how many lines had it
    last_update: float | None = None  # the `updated` that its attempt's record last had, which shows a change
    kept: bool = False  # whether it is kept stopped, because its volume may hold files that the store lacks
    restarted: float | None = None  # since when a kept pod has been running again, to upload those files
    recovered: records.StoredSave | None = None  # the newest save that it uploaded from its volume

    def usd(self, now: float) -> float:
        """Return what this run has cost so far."""
        seconds = self.billed_seconds
        if self.order and self.id:
            seconds += max(0, (self.removed or self.ended or now) - self.sent)
        elif self.ready:
            seconds += max(0, now - self.ready)
        return seconds * self.usd_per_hour / 3600


class JobRecord(records.VersionedRecord):
    """The content of job.json: everything that the client knows about a job, except its request."""

    indent = None
    format: int = 2
    action: JobAction = "train"  # For "generate", the steps are pictures.
    name: str
    model: str
    where: Where
    endpoint: str | None = None
    store: StoreAccess
    out: str  # the output folder
    cwd: str = ""  # the working directory at submission, from which a local job's paths count
    digest: str = ""  # of the request, its files and where it runs; empty for a pod that another computer started
    quote: dict[str, Any] = {}
    metadata: Any = None  # the request's
    steps_total: int | None = None
    max_cost_usd: float | None = None
    default_cap_usd: float | None = None  # the cap that lorapod chose for the quote, until the user sets one
    created: float
    began: float  # when it was last submitted or resumed
    state: State = "queued"
    detail: str = ""  # a sentence about the state
    stop_asked: float | None = None  # when the user cancelled it
    looked: float = 0  # when it was last polled
    next_try: float = 0  # the earliest time for the next run, after one could not start
    runs: list[JobRun] = []
    progress: dict[str, Any] = {}  # the worker's latest progress report
    gpu_use: float | None = None  # in percent
    result: dict[str, Any] | None = None
    uploads: list[str] = []  # for "generate": the keys of its inputs, until they have been removed from the store
    is_fetched: bool = False  # whether the finished job's files have been downloaded

    # The remaining fields are only for endpoints. `shared_lifecycle.py` keeps them.
    webhook: str | None = None  # It may hold a token.
    submission_key: str = ""  # of the newest of the store's submissions that this record knows
    order: int = 0  # how many runs the name had in the store before the latest
    first_number: int = 0  # of the first run since it was last submitted or resumed; 0 until that is sent
    has_inline_dataset: bool = False  # whether its request has `dataset_files`, which another client's copy lacks
    is_end_shared: bool = False  # whether the store says that no run may follow
    is_deleted: bool = False  # whether its submission has gone from the store

    @property
    def is_shared(self) -> bool:
        """Whether clients with other homes may act on the job too."""
        return self.where == "endpoint" and self.action == "train"

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED_STATES

    @property
    def open_run(self) -> JobRun | None:
        """The run that has not ended yet, if there is one."""
        if self.runs and self.runs[-1].ended is None:
            return self.runs[-1]
        return None

    @property
    def kept_runs(self) -> list[JobRun]:
        """The ended runs whose pods are kept."""
        return [run for run in self.runs if run.kept and run.id and run.ended]

    @property
    def worker_job_ids(self) -> set[str]:
        """The ids under which workers record this job's attempts."""
        if self.where == "endpoint":
            return {run.id for run in self.runs if run.id}
        return {run.token for run in self.runs}

    @property
    def retry_advice(self) -> str:
        """How the user tries again after a failure, as the end of a sentence."""
        return "resume the job" if self.action == "train" else "send the request again"

    def kept_run(self, token: str) -> JobRun | None:
        """Return the run with that token, if its pod is still kept."""
        return next((run for run in self.kept_runs if run.token == token), None)

    def usd(self, now: float) -> float:
        """Return what all of the job's runs have cost so far. On an endpoint, it is an estimate on the high side."""
        return sum(run.usd(now) for run in self.runs)

    def seconds_to_cap(self, usd_per_hour: float, now: float) -> float:
        """Return the time that the rest of the cap buys at that price."""
        if not (self.max_cost_usd and usd_per_hour):
            return math.inf
        return 3600 * (self.max_cost_usd - self.usd(now)) / usd_per_hour

    def recovered_folder_of(self, result: dict[str, Any]) -> str:
        """Return the store's subfolder for a result's LoRAs if a pod has recovered them, and otherwise empty text."""
        checksums = {lora["sha256"] for key in ("loras", "last_loras") for lora in result.get(key) or []}
        for run in self.runs:
            save = run.recovered
            if run.order and save and checksums == {lora.sha256 for lora in save.loras + save.picks}:
                return run.order.recovered_folder
        return ""


class JobRequests(records.VersionedRecord):
    """The content of request.json."""

    indent = None
    asked: dict[str, Any] = {}  # the request as the user gave it
    sent: dict[str, Any] = {}  # the `input` that a worker gets
    runpod: dict[str, Any] = {}  # the `runpod` block, with its GPUs and image resolved
