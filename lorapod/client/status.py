"""Where a job stands."""

import time
from dataclasses import dataclass
from typing import Any

from lorapod.client.job_records import ENDED, JobRecord, State, Where
from lorapod.runpod_api.rest import CONSOLE


@dataclass(frozen=True, kw_only=True)
class Status:
    name: str
    model: str
    where: Where
    state: State
    detail: str  # a sentence about the state, or none
    created: float
    waited: float  # seconds since the latest run was asked for
    start_timeout: float | None  # of a pod
    phase: str | None
    step: int
    steps_total: int | None
    loss: float | None
    seconds_per_step: float | None
    eta_seconds: float | None
    usd: float | None  # so far
    max_cost_usd: float | None
    store: str
    endpoint: str | None
    runpod_id: str | None  # of the latest job in the queue, or the latest pod
    console_url: str | None
    tracking_url: str | None
    ssh_command: str | None
    gpu: str | None
    gpu_use: float | None  # percent
    kept_pods: list[str]  # stopped, as their volumes may hold a LoRA that the store lacks
    result: dict[str, Any] | None  # the `train` result or the failure, once there is one
    trouble: str | None = None  # why this may be out of date

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED


def status_of(record: JobRecord, trouble: str | None = None) -> Status:
    run, progress, result = record.runs[-1] if record.runs else None, record.progress, record.result or {}
    is_over, cost = record.state in ENDED, result.get("cost") or {}
    usd, link = (is_over and cost.get("total_usd")) or progress.get("usd"), None
    if record.where == "pod":
        usd, link = round(sum(each.pod_usd(time.time()) for each in record.runs), 4), f"{CONSOLE}/pods"
        link += f"?id={run.id}" if run and run.id else ""
    elif record.where == "endpoint":
        link = f"{CONSOLE}/serverless/user/endpoint/{record.endpoint}"
    return Status(
        **record.model_dump(
            include={"name", "model", "where", "state", "detail", "created", "endpoint", "max_cost_usd"}
        ),
        steps_total=progress.get("steps_total") or record.steps_total,  # a worker's settings may overrule the request
        waited=time.time() - run.sent if run else 0,
        start_timeout=(run and run.start_timeout) or None,
        phase=None if is_over else progress.get("phase"),
        step=result["steps_done"] if is_over and "steps_done" in result else progress.get("step") or 0,
        loss=progress.get("loss"),
        seconds_per_step=progress.get("seconds_per_step"),
        eta_seconds=None if is_over else progress.get("eta_seconds"),
        usd=usd,
        store=record.store.url,
        runpod_id=run.id if run else None,
        console_url=link,
        tracking_url=result.get("tracking_url") or progress.get("tracking_url"),
        ssh_command=run.ssh_command if run and not is_over else None,
        gpu=(run and run.gpu) or cost.get("gpu"),
        gpu_use=None if is_over else record.gpu_use,
        kept_pods=[each.id for each in record.runs if each.kept and each.id],
        result=record.result if is_over else None,
        trouble=trouble,
    )
