"""All that is found out before a job may start: its checks, its quote, and the earlier jobs that bear on it."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from lorapod.client import Client, Job, Offer, Status
from lorapod.client.doctor import Check
from lorapod.client.earlier_jobs import EarlierJobs, is_stored_name
from lorapod.client.home import read_env_files
from lorapod.client.job_records import Where
from lorapod.console.render import error_message
from lorapod.core.errors import JobError

_CHECK_OF_ERROR = {"dataset": "Data", "store": "Store", "weights": "Model access", "gpu": "GPU", "runpod": "RunPod"}


@dataclass(frozen=True)
class JobInputs:
    """What a tab asks for. Its dataset is a snapshot, so equal inputs train the same."""

    request: dict[str, Any]
    options: dict[str, Any]  # the keyword arguments of `Client.prepare`
    is_demo: bool = False

    @property
    def name(self) -> str | None:
        """The name that the user has chosen."""
        name = self.request["params"].get("name")
        return str(name) if name else None

    @property
    def where(self) -> Where:
        if "pod" in self.options:
            return "pod"
        return "endpoint" if "endpoint" in self.options else "local"


@dataclass(frozen=True)
class TakenName:
    name: str
    suggestion: str
    job: Job | None  # None if only the store knows the job


@dataclass(kw_only=True)
class JobReview:
    checks: list[Check] = field(default_factory=list)
    offer: Offer | None = None
    same_job: Job | None = None  # With an offer, it is a job that has ended and that the user wants to repeat.
    taken_name: TakenName | None = None
    others: list[Status] = field(default_factory=list)  # the jobs in progress

    @property
    def is_ready(self) -> bool:
        return self.offer is not None and all(check.state != "failed" for check in self.checks)


def review_job(client: Client, inputs: JobInputs, *, may_repeat: bool) -> JobReview:
    """Check and quote a job, unless an earlier one is the same or has its name. Nothing is started or billed.

    With `may_repeat`, a job that is the same but has ended is no obstacle.
    """
    earlier = EarlierJobs(client.services)
    review = JobReview(same_job=earlier.same_as(inputs.request, inputs.where))
    if review.same_job and not (may_repeat and review.same_job.status.has_ended):
        return review
    namesake = earlier.named(inputs.name) if inputs.name else None
    if inputs.name and namesake:
        return JobReview(taken_name=TakenName(inputs.name, earlier.free_name(inputs.name), namesake))

    with ThreadPoolExecutor() as pool:
        others = pool.submit(earlier.in_progress)
        try:
            read_env_files()
            pending_offer = pool.submit(_prepare, client, inputs)
            if not inputs.is_demo:  # It must work even if a key is wrong, or the network is down.
                review.checks = client.check(inputs.request, **inputs.options)
            review.offer = pending_offer.result()
        except Exception as error:
            if inputs.name and isinstance(error, JobError) and error.code == "conflict":
                return JobReview(taken_name=TakenName(inputs.name, earlier.free_name(inputs.name), None))
            failure = failed_check(error)
            failed = [check for check in review.checks if check.state == "failed"]
            if not any(failure.name == check.name or failure.text == check.text for check in failed):
                review.checks.append(failure)
        review.others = others.result()

    # The command line may have started it, from its own copy of the same pictures.
    duplicate = client.find_duplicate(review.offer) if review.offer else None
    return JobReview(same_job=duplicate) if duplicate and not duplicate.status.has_ended else review


def failed_check(error: Exception) -> Check:
    """Turn an error into a line of the checklist."""
    name = _CHECK_OF_ERROR.get(error.code, "Settings") if isinstance(error, JobError) else "Console"
    return Check(name, "failed", error_message(error))


def _prepare(client: Client, inputs: JobInputs) -> Offer:
    """Return the offer. Raise a conflict if the store has another job of its name."""
    request = inputs.request
    if inputs.is_demo:
        request = request | {"params": request["params"] | {"name": f"demo-{secrets.token_hex(3)}"}}
    offer = client.prepare(request, **inputs.options)
    is_stored_job = offer.stored_result or offer.resumes_from_step
    if inputs.name and not is_stored_job and is_stored_name(offer.store, offer.name):
        raise JobError("conflict", f"{offer.store.url} already has a job named {offer.name}.")
    return offer
