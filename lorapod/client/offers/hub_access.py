"""The check that a worker's Hugging Face token can download what its job needs."""

import os
from collections.abc import Mapping

from lorapod.client.credentials import HUB_KEY, is_secret_reference
from lorapod.client.job_needs import JobNeeds
from lorapod.client.services import Services
from lorapod.config.distilled import PREVIEWS_WITHOUT_DISTILLED, distilled_source
from lorapod.core.errors import JobError
from lorapod.hub.access import HubRepo, Refusal, find_refusal
from lorapod.hub.lookups import hub_url
from lorapod.weights.verify import check_hub_configs

_PUBLIC_HUB = "https://huggingface.co"


def check_hub_access(
    services: Services, job: JobNeeds, worker_env: Mapping[str, str], *, cache: str | None, token_fix: str
) -> list[str]:
    """Raise if the worker is sure to be refused a download. Return a warning if only a cached copy could save it.

    Args:
        cache: What may hold the weights already, such as "the network volume", or None if nothing can.
        token_fix: How to give the worker a token, as the start of a sentence.
    """
    if not _can_ask_as_worker(worker_env):
        return []
    warnings = []
    linked_repos = job.linked_repos()
    for repo in (*job.weight_repos(), *linked_repos):
        problem = _find_problem(services, job, repo, worker_env.get(HUB_KEY), token_fix)
        if problem is None:
            continue
        is_distilled = repo.name == distilled_source(job.model, job.process.model)
        is_for_previews = is_distilled and not job.generation
        if is_for_previews:
            problem += f" {PREVIEWS_WITHOUT_DISTILLED}"
        elif is_distilled:
            problem += " To do without these weights, set distilled to false (--no-distilled)."
        if cache is None or repo in linked_repos:
            raise JobError("dataset" if repo.is_dataset else "weights", f"{problem} Nothing was started.")
        outcome = "previews will be generated on the model that is trained" if is_for_previews else "the job will fail"
        warnings.append(f"{problem} Otherwise {outcome}, unless {cache} has these weights.")
    check_hub_configs(job.model, job.process.model, worker_env.get(HUB_KEY))
    return warnings


def _can_ask_as_worker(worker_env: Mapping[str, str]) -> bool:
    """Tell whether this computer can put the same question to the same Hub as the worker will."""
    worker_hub = (worker_env.get("HF_ENDPOINT") or _PUBLIC_HUB).rstrip("/")
    is_offline = "1" in (os.environ.get("HF_HUB_OFFLINE"), worker_env.get("HF_HUB_OFFLINE"))
    return worker_hub == hub_url() and not is_offline and not is_secret_reference(worker_env.get(HUB_KEY, ""))


def _find_problem(services: Services, job: JobNeeds, repo: HubRepo, token: str | None, token_fix: str) -> str | None:
    refusal = services.recent.get(("refusal", repo, token), lambda: find_refusal(repo, token))
    lack = f"the worker's {HUB_KEY} has no access to it" if token else f"the worker has no {HUB_KEY}"
    if refusal is Refusal.GATED:
        return (
            f"{repo.name} is gated, and {lack}. Accept its terms at {repo.url}. {token_fix} a token of the same "
            "account that may read gated repos."
        )
    distilled = job.model.distilled
    # The stock repo exists, so a mirror that does not know it proves nothing about the token.
    if refusal is Refusal.NOT_FOUND and repo.name not in (job.model.repo, distilled and distilled.repo):
        return f"{repo.name} does not exist, or it is private and {lack}. Check its name. {token_fix} a token for it."
    return None
