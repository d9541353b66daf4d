"""From a caller's request to its offers: the defaults, the place to run, and the digest that tells jobs apart."""

import copy
import os
from pathlib import Path
from typing import Any

from lorapod.client.defaults import with_defaults
from lorapod.client.generation.offers import propose_generation
from lorapod.client.offer import Offer
from lorapod.client.offers.endpoint import endpoint_offer
from lorapod.client.offers.local import local_offer
from lorapod.client.offers.pod import pod_offer
from lorapod.client.pod_options import AUTO, parse_options
from lorapod.client.proposal import Proposal, propose_place, require_set_up
from lorapod.client.questions import Questions
from lorapod.client.services import Services
from lorapod.client.webhooks import check_webhook
from lorapod.config.link_lists import as_source
from lorapod.config.supported_models import require_supported_request
from lorapod.core.errors import JobError
from lorapod.core.redact import map_leaves
from lorapod.core.settings import read_forced_params
from lorapod.core.validation import is_oversized
from lorapod.run_state.fingerprint import digest


def make_proposal(
    services: Services,
    request: dict[str, Any],
    endpoint: str | None,
    pod: str | None,
    out: Path | str | None,
    questions: Questions,
    *,
    name: str | None = None,
    may_choose_place: bool = False,
    webhook: str | None = None,
) -> Proposal:
    """Check and quote a request for the place that the arguments name."""
    check_arguments(request, endpoint, pod)
    if webhook is not None:
        check_webhook(webhook, endpoint)
        proposal = make_proposal(services, request, endpoint, pod, out, questions, name=name)
        proposal.offers[0].webhook = webhook
        return proposal
    endpoint = endpoint and endpoint.strip()
    original = map_leaves(request, path_to_text)
    require_supported_request(original)
    options = parse_options(original.get("runpod"))
    if pod and pod.lower() != AUTO:
        options = parse_options((original.get("runpod") or {}) | {"gpu": pod})
    if original.get("action") == "generate":
        return propose_generation(
            services,
            original,
            options,
            questions,
            endpoint=endpoint,
            is_on_pod=bool(pod),
            out=out,
            may_choose_place=may_choose_place,
        )
    forced_params = read_forced_params(options.env) if pod else services.settings.forced_params
    forced_model = None if endpoint else forced_params.get("model")
    if may_choose_place and not (pod or endpoint):
        require_set_up(services.settings, original)
    original = with_defaults(services, original, questions, endpoint=endpoint, forced_model=forced_model)
    request = copy.deepcopy(original)
    request.pop("runpod", None)
    params = request.get("params") or {}
    if name and not params.get("name"):
        request["params"] = params | {"name": name}

    if pod:
        proposal = Proposal([pod_offer(services, request, out, options, questions)])
    elif endpoint:
        proposal = Proposal([endpoint_offer(services, request, out, endpoint, questions)])
    elif may_choose_place:
        proposal = propose_place(services, request, out, options, questions)
    else:
        proposal = Proposal([local_offer(services, request, out, questions)])

    for offer in proposal.offers:
        if options.model_fields_set and offer.where != "pod":
            offer.warnings.append("The runpod block was ignored, because it applies only to jobs on a pod (--pod).")
        trigger_word = offer.sent["params"].get("trigger_word")
        if trigger_word and not params.get("trigger_word"):
            original["params"] = (original.get("params") or {}) | {"trigger_word": trigger_word}
        offer.asked = original
        offer.digest = _offer_digest(offer)
        if pod and pod.lower() != AUTO:  # This is noted after the digest, since another GPU makes no other job.
            offer.asked = original | {"runpod": (original.get("runpod") or {}) | {"gpu": pod}}
    return proposal


def check_arguments(request: object, endpoint: str | None, pod: str | None) -> None:
    if not isinstance(request, dict) or is_oversized(request):
        raise JobError(
            "invalid_request", 'The request must be a small object, such as {"model": ..., "params": {...}}.'
        )
    if endpoint is not None and pod is not None:
        raise JobError(
            "invalid_request", "A job runs either on an endpoint or on a pod. Pass only one of --endpoint and --pod."
        )
    if any(value is not None and not value.strip() for value in (endpoint, pod)):
        raise JobError("invalid_request", "--endpoint or --pod is empty. Give the flag a value, or leave the flag out.")


def path_to_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _offer_digest(offer: Offer) -> str:
    """Return a digest that is equal for two offers of the same job.

    The name, the price and the cap are generated or looked up for each offer, so they count only if the user gave
    them. The time limit never counts, because the day's price may shorten it.
    """
    user_keys = {key for key, value in (offer.asked.get("params") or {}).items() if value is not None}
    generated_keys = ({"name", "usd_per_hour", "max_cost_usd"} - user_keys) | {"max_seconds", "metadata"}
    params = {key: value for key, value in offer.sent["params"].items() if key not in generated_keys}
    if "dataset_path" in params:  # The same links are the same job when they have been signed again.
        params["dataset_path"] = as_source(params["dataset_path"])
    if "datasets" in params:
        params["datasets"] = [entry | {"path": as_source(entry["path"])} for entry in params["datasets"]]
    local_inputs = [str(Path.cwd()), offer.dataset] if offer.where == "local" else None
    return digest([offer.model, params, offer.where, offer.endpoint, offer.asked.get("runpod"), local_inputs])
