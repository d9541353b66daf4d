"""The offer for a job on a serverless endpoint."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorapod.client.container import weights_gb
from lorapod.client.credentials import HUB_KEY, S3_KEY, is_secret_reference, require_aws_settings, s3_server_url
from lorapod.client.drivers.endpoint import MAX_RUN_SECONDS, TIMEOUT_MARGIN_SECONDS
from lorapod.client.endpoint_code import uses_stock_image, version_warnings
from lorapod.client.job_needs import JobNeeds, requested_services
from lorapod.client.offer import Offer
from lorapod.client.offers.default_cap import set_default_cap
from lorapod.client.offers.draft import Quotable, TrainingDraft, request_settings
from lorapod.client.offers.endpoint_gpus import EndpointQuotes, quote_endpoint
from lorapod.client.offers.hub_access import check_hub_access
from lorapod.client.offers.quote_range import with_range
from lorapod.client.offers.trigger_word import require_prompt_words
from lorapod.client.questions import Questions
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess
from lorapod.client.store_choice import default_store_url, resolve_store
from lorapod.core.advice import Advice, param_name
from lorapod.core.errors import JobError
from lorapod.core.settings import PARAM_PREFIX, read_forced_params
from lorapod.core.units import format_duration, format_usd
from lorapod.hardware.gpu_table import HIGHEST_LIST_USD_PER_HOUR
from lorapod.runpod_api.http import RefusedError
from lorapod.runpod_api.rest import Endpoint

_DOWNLOAD_ALLOWANCE_SECONDS = 3600  # Downloads may be far slower than quoted.
_MIN_RUN_SECONDS = 60
_MIN_RUN_TO_START_RATIO = 3  # A shorter run would spend most of its time on getting ready to train.
_UNKNOWN_GPU_SLOWDOWN = 3  # against the H100 that is quoted, in time at the highest price


def endpoint_offer(
    services: Services, request: dict[str, Any], out: Path | str | None, id_or_name: str, questions: Questions
) -> Offer:
    """Check and quote a job for an endpoint. The quote is for its first pool, and has the range over all of them."""
    # A mistake in the request is reported before a key is needed.
    draft = TrainingDraft(services.settings, request, out, {})
    endpoint = find_endpoint(services, id_or_name)
    endpoint_id = endpoint.id if endpoint else id_or_name
    env = endpoint.env if endpoint else {}
    forced_params = {key: value for key, value in read_forced_params(env).items() if value}
    if forced_params:
        draft = TrainingDraft(services.settings, request, out, forced_params)
    draft.check_model_files(env)
    draft.read_dataset()
    store, is_new_store = choose_endpoint_store(services, endpoint, draft.job.params.store)
    require_prompt_words(services, draft, store, questions)
    return offer_on_endpoint(services, draft, endpoint_id, endpoint, store, is_new_store=is_new_store)


def offer_on_endpoint(
    services: Services,
    draft: Quotable,
    endpoint_id: str,
    endpoint: Endpoint | None,
    store: StoreAccess,
    *,
    is_new_store: bool,
) -> Offer:
    """Quote a checked request, and give it its limits. `endpoint` is what `find_endpoint` has returned."""
    env = endpoint.env if endpoint else {}
    draft.installs_on_worker = endpoint is None or uses_stock_image(endpoint)
    quotes = quote_endpoint(services, draft, endpoint)
    offer = draft.offer(
        with_range(quotes.plan_results),
        store,
        where="endpoint",
        endpoint=endpoint_id,
        hardware=f"endpoint {endpoint_id} ({quotes.hardware})",
        is_new_store=is_new_store,
        may_inline=True,
    )

    if store.sends_keys:
        store.s3_config()  # It raises for keys that cannot be sent.
        offer.keys = {S3_KEY: "to write to the store, in the job's s3Config"}
    if endpoint:
        offer.worker_settings = request_settings(env)
        offer.warnings += _check_endpoint(services, JobNeeds.of(offer.sent, env), endpoint)
        if uses_stock_image(endpoint):
            offer.updates_endpoint = True
            offer.warnings += version_warnings(endpoint)
    else:
        offer.warnings.append(
            "Your RunPod key cannot read the endpoint's settings, so the quote assumes an H100 and has no price."
        )
    _set_limits(offer, quotes, env)
    return offer


def find_endpoint(services: Services, id_or_name: str) -> Endpoint | None:
    """Return the endpoint's settings, or None if the key may send it jobs but may not read its settings.

    Raises:
        JobError: The endpoint does not exist or is not allowed any workers, or several have the name.
    """
    return services.recent.get(("endpoint", id_or_name), lambda: _read_endpoint(services, id_or_name))


def _read_endpoint(services: Services, id_or_name: str) -> Endpoint | None:
    endpoint_id = _endpoint_id(services, id_or_name)
    try:
        endpoint = services.rest.endpoint(endpoint_id)
    except RefusedError as error:
        if error.status not in (401, 403) or endpoint_id != id_or_name:
            raise
        return None
    if endpoint and endpoint.workers.get("max") == 0:
        raise JobError(
            "runpod",
            f"Endpoint {endpoint_id} has its maximum number of workers set to 0. RunPod does this after a week "
            f"without jobs. Run `lorapod deploy --endpoint {endpoint_id}` to allow workers again.",
        )
    return endpoint


def _endpoint_id(services: Services, id_or_name: str) -> str:
    """Return the endpoint's id. An id is tried first, because a key that may only send jobs cannot list endpoints."""
    refusal = None
    try:
        if services.queue(id_or_name).health() is not None:
            return id_or_name
    except RefusedError as error:  # The queue may refuse a name as malformed, or as none of this key's endpoints.
        refusal = error if error.status in (401, 402, 403) else None
    try:
        endpoint_id = services.rest.endpoint_id_of(id_or_name)
    except RefusedError as error:
        if error.status not in (401, 403):
            raise
        raise refusal or JobError(
            "invalid_request",
            f"RunPod has no endpoint {id_or_name}, or that is a name, which your key may not look up. Give the "
            "endpoint's id, as RunPod's console shows it.",
        ) from None
    if endpoint_id:
        return endpoint_id
    raise refusal or JobError(
        "invalid_request",
        f"RunPod has no endpoint {id_or_name}. Check the id or name, or {Advice.CREATE_AN_ENDPOINT}.",
    )


def choose_endpoint_store(
    services: Services, endpoint: Endpoint | None, requested_url: str | None
) -> tuple[StoreAccess, bool]:
    """Return the store for a job on the endpoint, and whether it is the default Hub repo because none was set."""
    env = endpoint.env if endpoint else {}
    forced_url = env.get(f"{PARAM_PREFIX}STORE")
    endpoint_url = env.get("LORAPOD_STORE")
    url = forced_url or requested_url or services.settings.store or endpoint_url
    volume = next(iter(endpoint.network_volumes), None) if endpoint else None
    access = resolve_store(services, url or services.recent.get("default store", default_store_url), volume)

    if access.url.startswith("hf:") and endpoint and not env.get("HF_TOKEN"):
        raise JobError(
            "store",
            f"Endpoint {endpoint.id} has no HF_TOKEN, so it cannot write to {access.url}. Run "
            f"{_copy_command(endpoint, HUB_KEY)} to copy your token to the endpoint.",
        )
    if access.url.startswith("s3:"):
        endpoint_server = s3_server_url(env)
        is_same_server = endpoint_server == s3_server_url(require_aws_settings())
        has_keys = bool(env.get("AWS_ACCESS_KEY_ID"))
        if has_keys and url in (forced_url, endpoint_url):
            # The store is the endpoint's own, so this computer reads it from the endpoint's server. That is not
            # possible if the server's address is a reference to a RunPod secret.
            if not is_same_server and not is_secret_reference(endpoint_server):
                access.s3_url = endpoint_server
        elif not forced_url:  # A worker whose store is forced ignores a job's keys.
            access.sends_keys = not (has_keys and is_same_server)
    return access, not url


def _set_limits(offer: Offer, quotes: EndpointQuotes, env: Mapping[str, str]) -> None:
    """Give the job a price, a cap and a time limit. It may get any of the GPUs, so they assume the highest price."""
    params = offer.sent["params"]
    price = quotes.highest_price or _positive_setting(env, "LORAPOD_USD_PER_HOUR") or params.get("usd_per_hour")
    if not price:
        price = HIGHEST_LIST_USD_PER_HOUR
        offer.warnings.append(
            f"The endpoint's price is unknown, so the job's limits assume {format_usd(price)} an hour. To give the "
            "real price, set usd_per_hour."
        )
    params["usd_per_hour"] = price

    longest_seconds = offer.quote["seconds_range"][1]
    slowdown = 1 if quotes.are_gpus_known else _UNKNOWN_GPU_SLOWDOWN
    set_default_cap(offer, [(slowdown * longest_seconds, price)])
    assert offer.max_cost_usd is not None

    # RunPod's timeout is all that ends the bill of a worker that hangs, so the cap must pay for the whole of it.
    affordable_seconds = math.floor(3600 * offer.max_cost_usd / price) - TIMEOUT_MARGIN_SECONDS
    if affordable_seconds < _MIN_RUN_SECONDS:
        least_usd = math.ceil(100 * price * (_MIN_RUN_SECONDS + TIMEOUT_MARGIN_SECONDS) / 3600) / 100
        raise JobError(
            "invalid_request",
            f"A cap of {format_usd(offer.max_cost_usd)} is too low for a worker that costs up to {format_usd(price)} "
            f"an hour. Set {param_name('max_cost_usd')} to {least_usd:.2f} or more.",
        )
    usual_seconds = round(2 * slowdown * longest_seconds + _DOWNLOAD_ALLOWANCE_SECONDS)
    wanted_seconds = params.get("max_seconds") or _endpoint_max_seconds(offer, env) or usual_seconds
    params["max_seconds"] = min(wanted_seconds, affordable_seconds, MAX_RUN_SECONDS)


def _endpoint_max_seconds(offer: Offer, env: Mapping[str, str]) -> float | None:
    """Return the endpoint's default for a run's time limit, unless the job could hardly begin to train in that time."""
    seconds = _positive_setting(env, "LORAPOD_MAX_SECONDS")
    start_seconds = offer.quote["seconds"] - offer.quote["parts"].get("training", 0)
    if seconds and seconds < _MIN_RUN_TO_START_RATIO * start_seconds:
        offer.warnings.append(
            f"The endpoint's LORAPOD_MAX_SECONDS of {format_duration(seconds)} is too short for {offer.model}, so "
            f"this job gets a longer time limit. To choose one, set {param_name('max_seconds')}."
        )
        return None
    return seconds


def _positive_setting(env: Mapping[str, str], name: str) -> float | None:
    with contextlib.suppress(KeyError, ValueError):
        if 0 < float(env[name]) < math.inf:
            return float(env[name])
    return None


def _check_endpoint(services: Services, job: JobNeeds, endpoint: Endpoint) -> list[str]:
    """Raise if the endpoint cannot download what the job needs. Return warnings about what else it may lack."""
    # RunPod's API does not show the cached model, so the endpoint may always have the weights.
    token_fix = f"Run {_copy_command(endpoint, HUB_KEY)} with HF_TOKEN set to"
    warnings = check_hub_access(services, job, endpoint.env, cache="the endpoint's cached model", token_fix=token_fix)
    for service, requested in requested_services(job.params, job.process).items():
        if service.is_asked_for(requested) and not endpoint.env.get(service.key_variable):
            warnings.append(
                f"The endpoint has no {service.key_variable}, so nothing is sent to {service.label}. To add it, run "
                f"{_copy_command(endpoint, service.key_variable)}."
            )
    if job.has_s3_links() and not endpoint.env.get(S3_KEY):
        warnings.append(
            "The endpoint has no AWS keys for the job's s3:// links. To add them, run "
            f"{_copy_command(endpoint, S3_KEY)}."
        )
    model = job.model
    if 0 < endpoint.disk < weights_gb(model) and not endpoint.network_volumes:
        warnings.append(
            f"The endpoint's disk is too small for {model.key}. Unless the endpoint has this model cached, run "
            f"`lorapod deploy --endpoint {endpoint.id}` with --model {model.key}."
        )
    return warnings


def _copy_command(endpoint: Endpoint, key_name: str) -> str:
    return f"`lorapod deploy --endpoint {endpoint.id} --key {key_name}`"
