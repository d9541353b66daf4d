"""Where a job runs if the user has not said: on this computer if it can, and else on a pod that they may accept."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.client.offer import Offer
from lorapod.client.offers.draft import TrainingDraft
from lorapod.client.offers.local import local_offer
from lorapod.client.offers.pod import pod_choices
from lorapod.client.pod_options import RunPodOptions
from lorapod.client.questions import Questions, UnansweredError
from lorapod.client.services import Services
from lorapod.config.request import parse_request
from lorapod.config.schema import ProcessConfig
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.hardware import nvml
from lorapod.hardware.device import can_train_here, choose_device, gpu_of_device
from lorapod.models import Model

_RUN_INIT = "To train on a rented GPU, run `lorapod init`, and then this command again."


@dataclass(frozen=True)
class Proposal:
    """The ways to run a job. None of them has cost anything.

    Attributes:
        offers: One offer, or the cheapest pod and then the fastest.
        why_not_here: Why this computer cannot train the job, if the offers are pods that the user did not ask for.
    """

    offers: list[Offer]
    why_not_here: str | None = None


def require_set_up(settings: Settings, request: dict[str, Any]) -> None:
    """Send a new user to `lorapod init` before they are asked for a model, if no answer could be trained."""
    parsed = parse_request({key: value for key, value in request.items() if key != "runpod"}, {})
    has_model = parsed.named_model or settings.model
    may_have_own_weights = parsed.params.model_path or parsed.params.config or settings.forced_params
    if has_model or may_have_own_weights or os.environ.get("RUNPOD_API_KEY"):
        return
    if nvml.read_gpu() is None:
        raise JobError("gpu", f"This computer has no NVIDIA GPU. {_RUN_INIT}")


def propose_place(
    services: Services, request: dict[str, Any], out: Path | str | None, options: RunPodOptions, questions: Questions
) -> Proposal:
    draft = TrainingDraft(services.settings, request, out, None)
    if draft.job.process.device == "cpu":  # A pod would train on its CPU too.
        return Proposal([local_offer(services, request, out, questions)])
    problem = gpu_problem(draft.job.model, draft.job.process, needs_own_torch=draft.settings.uses_builtin_trainer)
    if problem is None:
        try:
            return Proposal([local_offer(services, request, out, questions)])
        except JobError as error:
            if error.code != "out_of_memory":
                raise
            problem = error

    if not os.environ.get("RUNPOD_API_KEY"):
        raise problem.followed_by(_RUN_INIT)
    try:
        return Proposal(pod_choices(services, request, out, options, questions), str(problem))
    except JobError as error:
        if isinstance(error, UnansweredError) or error.code in ("dataset", "conflict"):
            raise
        raise problem.followed_by(f"A pod cannot be offered either. {error}") from None


def gpu_problem(model: Model, process: ProcessConfig, *, needs_own_torch: bool, verb: str = "train") -> JobError | None:
    """Return why this computer cannot run the job, as far as that shows without planning it."""
    if not can_train_here():
        return JobError("gpu", "On Windows, lorapod can train only inside WSL.")
    try:
        gpu = gpu_of_device(process.device or "cuda")
    except JobError as error:  # Its driver is broken.
        return error
    try:
        choose_device(model, process)
        if gpu and needs_own_torch:
            nvml.require_driver(gpu)
    except JobError as error:
        return error if gpu else JobError("gpu", f"This computer has no GPU that can {verb} {model.key}.")
    return None
