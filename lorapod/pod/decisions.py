"""The watchdog's decisions about limits and results, as functions of their arguments alone."""

import math
from typing import Any

from lorapod.core.errors import Reason
from lorapod.core.results import Result
from lorapod.formats.pod_order import PodOrder


def with_remaining_limits(
    request: dict[str, Any], order: PodOrder, *, ready_at: float, now: float
) -> dict[str, Any] | None:
    """Return the request with its limits lowered to what the pod has left, or None if the cost cap is used up.

    The job counts only the cost of its own attempts. So the cap is lowered by what earlier pods cost outside their
    attempts, and by this pod's start, which lasted until `ready_at`.
    """
    params = dict(request["params"])
    seconds_left = min(params.get("max_seconds") or math.inf, order.seconds_left(now))
    if math.isfinite(seconds_left):
        params["max_seconds"] = max(1, seconds_left)

    cap_usd = params.get("max_cost_usd")
    if cap_usd:
        start_usd = max(0, ready_at - order.created) * order.usd_per_hour / 3600
        usd_left = cap_usd - order.usd_outside - start_usd
        if usd_left <= 0:
            return None
        params["max_cost_usd"] = usd_left

    params["usd_per_hour"] = order.usd_per_hour or None
    return request | {"params": params}


def has_unstored_lora(result: Result | None) -> bool:
    """Return whether the job ended with the only copy of its LoRA on this pod's disk."""
    if not result:
        return False
    return result.get("code") == "store" and result.get("reason") == Reason.LORA_NOT_STORED


def must_keep_disk(result: Result | None, order: PodOrder) -> bool:
    """Return whether the pod must be stopped instead of removed. Only a volume of its own outlasts a stop."""
    return has_unstored_lora(result) and order.keeps_disk


def result_after_retry(earlier: Result | None, later: Result | None) -> Result | None:
    """Choose the result that stands once the job has run again.

    A retry that crashes or is stopped says nothing about an unstored LoRA, so the earlier result stays. The retry
    counts if it stored the LoRA, failed to store it again, or found that another worker has taken the job over.
    """
    if not has_unstored_lora(earlier):
        return later
    if later and (later.get("finished") or later.get("code") == "conflict" or has_unstored_lora(later)):
        return later
    return earlier
