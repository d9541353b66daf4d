"""The status that a job reports to the user."""

from dataclasses import dataclass, field
from typing import Any

from lorapod.client.drivers.pod_volume import USD_PER_GB_DAY
from lorapod.client.job_records import ENDED_STATES, JobRecord, JobRun, State, Where
from lorapod.core.results import with_metadata
from lorapod.formats.pod_order import JobAction
from lorapod.runpod_api.rest import CONSOLE


@dataclass(frozen=True, kw_only=True)
class Status:
    """A snapshot of a job. A field is None if its value is not known yet, or does not apply.

    The `state` is one of these:

    - "queued": The job waits for a worker, or for another job on this computer to end.
    - "starting": Its pod is starting.
    - "running": A worker has it.
    - "stopping": It was cancelled or its run is ending, and the worker may still be saving.
    - "paused": Its run ended early. `Job.follow` and `Job.wait` submit it again.
    - "finished": Training is complete.
    - "stopped": It was cancelled, or reached its spending cap or time limit. `Job.resume` continues it.
    - "failed": It ended with an error.

    Attributes:
        name: The job's name.
        job_id: The job's `Job.id`, which tells it from other jobs of that name.
        action: "train" or "generate". For "generate", `step` and `steps_total` count pictures.
        model: The model's key.
        where: "local", "endpoint" or "pod".
        state: One of the states above.
        detail: A sentence about the state, such as the cause of a failure. It may be empty.
        is_stop_pending: Whether the job was cancelled, and that has not reached its run yet. The run is still billed.
        created: When the job was submitted, in seconds since the epoch.
        waited: The seconds since the latest run was requested.
        start_timeout: The seconds that a pod may take to start before it is removed.
        phase: What the worker is doing, such as "weights" or "training".
        fraction: How far the job is, from 0 to 1. It never goes back within an attempt, and is 1 once it has finished.
        previews: The newest previews in the store, as a result's `samples` has them.
        metadata: The request's `metadata`, as it was sent.
        step: The number of steps done.
        steps_total: The total number of steps.
        stored_step: The step of the newest save whose LoRAs are in the store, or 0.
        unstored_seconds: How long the store has taken nothing. It is 0 while the store works.
        loss: The latest training loss.
        seconds_per_step: The time that a training step takes.
        eta_seconds: An estimate of the time left.
        usd: The cost so far, in dollars. For pods, it covers their whole lifetime.
        max_cost_usd: The spending cap.
        store: The address of the job's store.
        endpoint: The endpoint's id.
        runpod_id: The id of the latest pod, or of the latest job in the endpoint's queue.
        console_url: A link to the pod or the endpoint in RunPod's console.
        tracking_url: A link to the job's run on Weights & Biases.
        ssh_command: The command that logs in to the running pod.
        gpu: The GPU's name.
        gpu_use: The utilisation of the pod's GPU, in percent.
        kept_pods: The ids of stopped pods whose volumes may hold a LoRA that the store lacks. RunPod bills for those
            volumes until `Job.fetch` gets the LoRA, or `Job.cancel(force=True)` discards it.
        kept_usd_per_day: What those volumes cost.
        restarted_pods: Those of the kept pods that are running again, and whose GPUs are billed.
        result: The `train` result or the failure, once the job has ended. `Job.fetch` adds the local paths.
        trouble: Why the last poll failed. If it is set, the other fields may be out of date.
    """

    name: str
    model: str
    where: Where
    state: State
    detail: str
    created: float
    waited: float
    start_timeout: float | None
    phase: str | None
    step: int
    steps_total: int | None
    stored_step: int | None
    unstored_seconds: float
    loss: float | None
    seconds_per_step: float | None
    eta_seconds: float | None
    usd: float | None
    max_cost_usd: float | None
    store: str
    endpoint: str | None
    runpod_id: str | None
    console_url: str | None
    tracking_url: str | None
    ssh_command: str | None
    gpu: str | None
    gpu_use: float | None
    kept_pods: list[str]
    kept_usd_per_day: float
    result: dict[str, Any] | None
    trouble: str | None = None
    job_id: str = ""
    action: JobAction = "train"
    fraction: float = 0
    previews: list[dict[str, Any]] = field(default_factory=list)
    metadata: Any = None
    is_stop_pending: bool = False
    restarted_pods: list[str] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        """Whether the state is "finished", "stopped" or "failed"."""
        return self.state in ENDED_STATES


def status_of(record: JobRecord, now: float, trouble: str | None = None) -> Status:
    """Build the status that a job's record shows at the time `now`."""
    run = record.runs[-1] if record.runs else JobRun(token="", sent=now)  # A job with no run yet gets the defaults.
    progress = record.progress
    result = record.result or {}
    cost = result.get("cost") or {}
    has_ended = record.has_ended

    step = progress.get("step") or progress.get("images_done") or 0
    stored_step = progress.get("stored_step")
    if has_ended and record.action == "generate":
        step = len(result.get("images") or [])
    elif has_ended and "steps_done" in result:  # It is 0 if the job was stopped while its store could not be read.
        stored_step = result["steps_done"] or stored_step or 0
        step = stored_step
    if record.action == "train" and run.from_step:  # A worker reports no step until it has restored its checkpoint.
        step = step or run.from_step
        stored_step = stored_step or run.from_step
    usd = progress.get("usd")
    if record.where == "pod":
        usd = round(record.usd(now), 4)
    elif has_ended:
        usd = cost.get("total_usd") or max(usd or 0, round(record.usd(now), 4)) or usd
    # A worker's settings may override the request.
    steps_total = progress.get("steps_total") or progress.get("images_total") or record.steps_total
    if steps_total:  # A job that was sent again with fewer steps ends where it already was.
        steps_total = max(steps_total, step)
    # A request to stop is noted at once, even while another process has the record's lock.
    is_stopping = bool(record.stop_asked) and not has_ended
    kept_gb = sum(kept.order.volume_gb for kept in record.kept_runs if kept.order)
    # A job that another computer started has its metadata only in what its worker has reported.
    known_metadata = (record.metadata, result.get("metadata"), progress.get("metadata"))
    metadata = next((value for value in known_metadata if value is not None), None)

    return Status(
        name=record.name,
        action=record.action,
        model=record.model,
        where=record.where,
        state="stopping" if is_stopping else record.state,
        is_stop_pending=is_stopping and record.open_run is not None and not (run.told_to_stop or run.removed),
        detail=record.detail,
        created=record.created,
        waited=now - run.sent,
        start_timeout=run.start_timeout or None,
        phase=None if has_ended else progress.get("phase"),
        fraction=1.0 if record.state == "finished" else progress.get("fraction") or 0.0,
        previews=_newest_previews(record),
        metadata=metadata,
        step=step,
        steps_total=steps_total,
        stored_step=stored_step,
        unstored_seconds=0 if has_ended else progress.get("unstored_seconds") or 0,
        loss=progress.get("loss"),
        seconds_per_step=progress.get("seconds_per_step"),
        eta_seconds=None if has_ended else progress.get("eta_seconds"),
        usd=usd,
        max_cost_usd=record.max_cost_usd,
        store=record.store.url,
        endpoint=record.endpoint,
        runpod_id=run.id,
        console_url=_console_url(record, run.id),
        tracking_url=result.get("tracking_url") or progress.get("tracking_url"),
        ssh_command=None if has_ended else run.ssh_command,
        gpu=run.gpu or cost.get("gpu"),
        gpu_use=None if has_ended else record.gpu_use,
        kept_pods=[kept.id for kept in record.kept_runs if kept.id],
        restarted_pods=[kept.id for kept in record.kept_runs if kept.id and kept.restarted],
        kept_usd_per_day=round(kept_gb * USD_PER_GB_DAY, 4),
        result=with_metadata(result, metadata) if has_ended and result else None,
        trouble=trouble,
    )


def _newest_previews(record: JobRecord) -> list[dict[str, Any]]:
    """Return the latest round of previews that the worker has reported, in its progress or in its last result."""
    in_progress = record.progress.get("previews") or []
    in_result = (record.result or {}).get("samples") or []
    newest_step = max((preview["step"] for preview in [*in_progress, *in_result]), default=0)
    return [preview for preview in in_result if preview["step"] == newest_step] or in_progress


def _console_url(record: JobRecord, runpod_id: str | None) -> str | None:
    if record.where == "local":
        return None
    if record.where == "endpoint":
        return f"{CONSOLE}/serverless/user/endpoint/{record.endpoint}"
    if runpod_id:
        return f"{CONSOLE}/pods?id={runpod_id}"
    return f"{CONSOLE}/pods"
