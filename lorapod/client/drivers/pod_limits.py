"""When a pod's time is up, as functions of the job's record and of this computer's clock alone."""

import math

from lorapod.client.drivers.base import Ended
from lorapod.client.job_records import JobRecord, JobRun
from lorapod.core.errors import JobError
from lorapod.core.results import error_result
from lorapod.core.units import format_duration
from lorapod.formats.pod_order import JOB_ENDS_BEFORE_CAP_SECONDS, POD_ENDS_BEFORE_CAP_SECONDS, PodOrder

_GRACE_SECONDS = 300  # A pod that has started gets this long to end by itself, after its deadline or its idle time.
_CANCEL_GRACE_SECONDS = 120
_OTHER_CLOCK_SECONDS = 900  # A deadline that another computer set is on that computer's clock.
_MIN_USEFUL_SECONDS = 120  # A new pod with less time left, or money for less, would never get to train.
_LAST_POLL_SECONDS = 10  # How long after a pod should have ended by itself it is ended for its cap.


def reason_for_no_new_pod(record: JobRecord, now: float) -> str | None:
    """Return the job's stop reason if a new pod could do nothing within the job's limits."""
    rates = [run.usd_per_hour for run in record.runs] or [record.quote.get("usd_per_hour") or 0]
    if record.seconds_to_cap(max(rates), now) < _MIN_USEFUL_SECONDS + JOB_ENDS_BEFORE_CAP_SECONDS:
        return "cost_cap"
    orders_since_resume = [run.order for run in record.runs if run.order and run.sent >= record.began]
    if orders_since_resume and _deadline_of(orders_since_resume[-1]) - now < _MIN_USEFUL_SECONDS:
        return "deadline"
    return None


def limit_passed(record: JobRecord, run: JobRun, order: PodOrder, now: float) -> Ended | None:
    """Return how the run ends if it is past a cancel, its cap or its deadline. The store cannot change that."""
    if record.stop_asked:
        # A pod that has not started has nothing to save, and one that cannot reach the store never sees the request.
        may_be_saving = run.heard and not record.progress.get("unstored_seconds")
        if not may_be_saving or now - record.stop_asked >= _CANCEL_GRACE_SECONDS:
            return Ended(stop_reason="terminated")

    if record.seconds_to_cap(run.usd_per_hour, now) <= POD_ENDS_BEFORE_CAP_SECONDS - _LAST_POLL_SECONDS:
        return Ended(stop_reason="cost_cap")
    grace_seconds = _GRACE_SECONDS if run.heard else 0
    if not record.digest:
        grace_seconds += _OTHER_CLOCK_SECONDS
    if now - _deadline_of(order) > grace_seconds:
        return Ended(stop_reason="deadline")
    return None


def is_unresponsive(run: JobRun, order: PodOrder, now: float) -> bool:
    """Tell whether the pod has not started in time, or has fallen silent since."""
    if run.heard:
        return now - run.heard > order.idle_seconds + _GRACE_SECONDS
    return now - run.sent >= run.start_timeout


def image_advice(order: PodOrder) -> str:
    """Say what to do about a pod whose command never ran."""
    if order.code_sha256:
        return "Its host may be unable to reach Docker Hub, so try again."
    return "Check the image's name, and set runpod.registry if the image is private."


def setup_failure(record: JobRecord, run: JobRun, last_output: str) -> Ended:
    """Describe a pod that could not install lorapod. Another would probably fail in the same way, so none follows."""
    message = run.setup_error or (
        f"Pod {run.id} ended before its job began, probably because it could not install lorapod. To try again and "
        f"see the cause, {record.retry_advice} and keep this computer on.{last_output}"
    )
    return Ended(error_result(JobError("trainer", message)))


def start_failure(run: JobRun, order: PodOrder, now: float, last_output: str) -> Ended:
    """Describe a pod that was ended before its command ran."""
    waited = format_duration(min(run.start_timeout, now - run.sent))
    limit = "runpod.start_timeout_minutes" if now - run.sent >= run.start_timeout else "the cap or the time limit"
    message = (
        f"Pod {run.id} had not started after {waited}, and was removed. {image_advice(order)} If the image is only "
        f"slow to download, raise {limit}.{last_output}"
    )
    return Ended(error_result(JobError("runpod", message)))


def _deadline_of(order: PodOrder) -> float:
    return math.inf if order.ends is None else order.ends
