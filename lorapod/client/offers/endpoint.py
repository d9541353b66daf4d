"""A job for a serverless endpoint."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

from lorapod.client.container import weights_gb
from lorapod.client.drivers.endpoint import MOST_SECONDS
from lorapod.client.offer import Offer
from lorapod.client.offers.draft import Draft
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess, access_to, offered_store, require_aws_settings, s3_url_in
from lorapod.core.errors import JobError
from lorapod.core.settings import PARAM_PREFIX
from lorapod.hardware.gpu_table import KNOWN_GPUS, GpuSpec
from lorapod.hardware.machine import named_machine
from lorapod.runpod_api.catalog import card_of, gpus_of, hourly
from lorapod.runpod_api.http import RefusedError
from lorapod.runpod_api.rest import Endpoint

_SPARE_SECONDS = 3600  # for downloads, which may be far slower than quoted
_LEAST_SECONDS = 600


def endpoint_offer(services: Services, request: dict[str, Any], out: Path | str | None, endpoint_id: str) -> Offer:
    Draft(services.settings, request, out, {})  # so that a mistake in the request needs no key to show
    endpoint = find_endpoint(services, endpoint_id)
    env = endpoint.env if endpoint else {}
    forced = {
        name.removeprefix(PARAM_PREFIX).lower(): value for name, value in env.items() if name.startswith(PARAM_PREFIX)
    }
    draft = Draft(services.settings, request, out, {key: value for key, value in forced.items() if value})
    draft.read_dataset()
    store, is_new = endpoint_store(services, endpoint, draft.job.params.store)
    cards = _cards(services, endpoint)
    (card, rate), count = cards[0], endpoint.gpu.count if endpoint else 1
    quoted = draft.quote(named_machine(card, count), (rate, "runpod_catalog" if rate else None))
    draft.warnings += _advice(draft, endpoint)
    others = ", or another card of its pools" if len(cards) > 1 else ""
    offer = draft.offer(
        quoted,
        store,
        may_inline=True,
        where="endpoint",
        endpoint=endpoint_id,
        hardware=f"endpoint {endpoint_id} ({f'{count} x ' if count > 1 else ''}{card.name}{others})",
        is_new_store=is_new,
    )
    dearest = max((rate for _, rate in cards if rate), default=None)
    params = offer.sent["params"]
    params |= {"usd_per_hour": dearest} if dearest else {}
    params["max_seconds"] = min(MOST_SECONDS, params.get("max_seconds") or _max_seconds(offer, env, dearest))
    return offer


def find_endpoint(services: Services, endpoint_id: str) -> Endpoint | None:
    """None if the key may send it jobs but not read its settings."""
    if services.queue(endpoint_id).health() is None:
        raise JobError(
            "invalid_request", f"RunPod has no endpoint {endpoint_id}: check its id, or run `lorapod deploy`."
        )
    try:
        endpoint = services.rest.endpoint(endpoint_id)
    except RefusedError as error:
        if error.status not in (401, 403):
            raise
        return None
    if endpoint and endpoint.workers.get("max") == 0:
        raise JobError(
            "runpod",
            f"Endpoint {endpoint_id} may have no workers, as happens after a week without jobs: run `lorapod deploy "
            f"--endpoint {endpoint_id}`.",
        )
    return endpoint


def endpoint_store(services: Services, endpoint: Endpoint | None, asked: str | None) -> tuple[StoreAccess, bool]:
    """And whether it is one that we offer."""
    env = endpoint.env if endpoint else {}
    forced, workers = env.get(f"{PARAM_PREFIX}STORE"), env.get("LORAPOD_STORE")
    chosen = forced or asked or services.settings.store or workers
    volume = next(iter(endpoint.network_volumes), None) if endpoint else None
    access = access_to(services, chosen or offered_store(), volume)
    if access.url.startswith("hf:") and endpoint and not env.get("HF_TOKEN"):
        raise JobError(
            "store",
            f"Endpoint {endpoint.id} has no HF_TOKEN to write {access.url} with: run `lorapod deploy --endpoint "
            f"{endpoint.id}`, which gives it yours.",
        )
    if access.url.startswith("s3:"):
        is_same = s3_url_in(env) == s3_url_in(require_aws_settings())
        if not (env.get("AWS_ACCESS_KEY_ID") and chosen in (forced, workers)):
            access.sends_keys = not (is_same and env.get("AWS_ACCESS_KEY_ID"))
        elif not is_same and "{{" not in s3_url_in(env):
            access.s3_url = s3_url_in(env)
    return access, not chosen


def _cards(services: Services, endpoint: Endpoint | None) -> list[tuple[GpuSpec, float | None]]:
    """With a worker's price an hour."""
    found = []
    for gpu in gpus_of(services.rest.gpu_types(), endpoint) if endpoint else []:
        price, card = hourly(gpu, "serverless"), card_of(gpu)
        assert endpoint and card
        found.append((card, price and price * endpoint.gpu.count))
    return found or [(KNOWN_GPUS["H100"], None)]


def _max_seconds(offer: Offer, env: dict[str, str], rate: float | None) -> float:
    """RunPod's timeout follows from it, and so bounds what a worker that hangs can cost."""
    with contextlib.suppress(KeyError, ValueError):
        if 0 < (seconds := float(env["LORAPOD_MAX_SECONDS"])) < math.inf:
            return seconds
    affordable = 1.2 * 3600 * offer.max_cost_usd / rate if offer.max_cost_usd and rate else math.inf
    return round(max(_LEAST_SECONDS, min(2 * offer.quote["seconds"] + _SPARE_SECONDS, affordable)))


def _advice(draft: Draft, endpoint: Endpoint | None) -> list[str]:
    if endpoint is None:
        return ["The key may not read the endpoint's settings, so the quote is for an H100, and has no price."]
    model, advice = draft.job.model, []
    deploy = f"`lorapod deploy --endpoint {endpoint.id}`"
    if model.gated and not endpoint.env.get("HF_TOKEN"):
        advice.append(f"{model.repo} is gated, and the endpoint has no HF_TOKEN: unless it is cached, run {deploy}.")
    if os.environ.get("DISCORD_WEBHOOK_URL") and not endpoint.env.get("DISCORD_WEBHOOK_URL"):
        advice.append(f"The endpoint has no DISCORD_WEBHOOK_URL, so there will be no notices: run {deploy}.")
    if 0 < endpoint.disk < weights_gb(model) and not endpoint.network_volumes:
        advice.append(
            f"The endpoint's disk is too small for {model.key}: unless it is cached, run {deploy} with --model."
        )
    return advice
