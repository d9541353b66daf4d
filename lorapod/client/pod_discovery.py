"""Recording the pods that lorapod has started from other computers."""

from collections.abc import Mapping

from lorapod.client.drivers.pod import order_of
from lorapod.client.job_folders import JobHistory
from lorapod.client.job_records import JobRecord, JobRequests, JobRun
from lorapod.client.services import Services
from lorapod.client.store_choice import resolve_store
from lorapod.core.settings import absolute_path
from lorapod.formats.pod_order import PodOrder
from lorapod.runpod_api.rest import Pod


def record_unknown_pods(services: Services, histories: Mapping[str, JobHistory], pods: list[Pod]) -> None:
    """Add a job to its action's history for each of lorapod's pods that no history knows."""
    for action in {order.action for _, order in _unknown_pods(histories, pods)}:
        history = histories[action]
        with history.locked_for_adding(is_urgent=True):
            for pod, order in _unknown_pods(histories, pods):
                if order.action == action:
                    history.add(_record_for_pod(services, pod, order), JobRequests())


def _unknown_pods(histories: Mapping[str, JobHistory], pods: list[Pod]) -> list[tuple[Pod, PodOrder]]:
    records = [record for history in histories.values() for _, record in history.entries()]
    known_tokens = {run.token for record in records for run in record.runs}
    orders = [(pod, order_of(pod)) for pod in pods]
    return [(pod, order) for pod, order in orders if order and order.run not in known_tokens]


def _record_for_pod(services: Services, pod: Pod, order: PodOrder) -> JobRecord:
    """Build the record of a job that another computer started, from what its pod shows."""
    run = JobRun(
        token=order.run,
        sent=order.created,
        id=pod.id,
        order=order,
        gpu=pod.gpu.id,
        usd_per_hour=pod.cost or order.usd_per_hour,
        heard=services.clock.now(),  # The start timeout is left to the client that started the pod.
        from_step=order.from_step,
    )
    volume = next((mount["volumeId"] for mount in pod.mounts.get("network") or []), None)
    return JobRecord(
        action=order.action,
        name=order.name,
        model=order.model,
        where="pod",
        store=resolve_store(services, order.store, volume),
        out=str(absolute_path("output")),
        created=order.created,
        began=order.created,
        state="running",
        runs=[run],
    )
