"""The creation or update of a serverless endpoint."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lorapod.client import endpoint_code, stock_image
from lorapod.client.container import CUDA_VERSION, disk_gb, weights_gb
from lorapod.client.credentials import store_needs
from lorapod.client.deploy_keys import endpoint_keys
from lorapod.client.drivers.endpoint import TIMEOUT_MARGIN_SECONDS
from lorapod.client.offers.draft import TrainingDraft
from lorapod.client.services import Services
from lorapod.client.store_access import VOLUME_MOUNT, StoreAccess
from lorapod.client.store_choice import default_store_url, require_data_center, resolve_store
from lorapod.config.request import parse_request
from lorapod.core import validation
from lorapod.core.advice import option_name
from lorapod.core.errors import JobError
from lorapod.core.settings import DEPLOYED_MODEL_VARIABLE
from lorapod.core.units import format_usd
from lorapod.hardware.machine import assumed_machine
from lorapod.models import Model
from lorapod.planning.start import INSTALL_SECONDS, SETUP_SECONDS
from lorapod.runpod_api import deployed_prices
from lorapod.runpod_api.catalog import find_gpu, price_per_hour, spec_of
from lorapod.runpod_api.http import RefusedError, UnreachableError
from lorapod.runpod_api.queue import LONGEST_SECONDS
from lorapod.runpod_api.rest import CONSOLE, Endpoint, GpuType

_DEFAULT_TIMEOUT_HOURS = 12
_RUNPOD_DEFAULT_TIMEOUT_SECONDS = 600
_MAX_POOLS = 3
_MAX_COST_RATIO = 1.5  # A pool is left out if the model's preset costs more than this many times the cheapest.


class DeployOptions(validation.NullIsUnset, BaseModel):
    """The options of a deployment. One that is left out keeps an existing endpoint's value."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | None = None
    endpoint: str | None = None
    name: validation.PathText | None = None
    image: validation.PathText | None = None
    registry: str | None = None
    gpu: list[str] = []  # names of pools or of GPUs
    gpu_count: validation.Count | None = None
    disk_gb: validation.Count | None = None
    volume: str | None = None
    store: validation.PathText | None = None
    timeout_hours: validation.Positive | None = None
    max_workers: validation.Count | None = None
    env: dict[str, str] = Field(default={}, repr=False)
    keys: list[Literal["HF_TOKEN", "AWS_ACCESS_KEY_ID", "WANDB_API_KEY", "DISCORD_WEBHOOK_URL"]] = []  # to copy


@dataclass(kw_only=True)
class Deployment:
    """A planned creation or update of an endpoint, which `Client.deploy` carries out.

    Attributes:
        existing: The id of the endpoint that will be updated, or None if one will be created.
        summary: The endpoint's settings, to show to the user. It holds no secret.
        todo: The steps that the user has to do by hand afterwards.
        body: The request for RunPod's API. It holds secrets.
        code_store: The store that gets this client's code, or None for an endpoint with the user's own image.
    """

    existing: str | None
    summary: dict[str, Any]
    todo: list[str]
    body: dict[str, Any] = field(repr=False)
    code_store: StoreAccess | None = field(default=None, repr=False)


def plan_deployment(services: Services, **raw_options: Any) -> Deployment:
    """Combine the options, an existing endpoint's settings and the defaults. Nothing is changed on RunPod."""
    try:
        options = DeployOptions.model_validate(raw_options)
    except ValidationError as error:
        raise validation.invalid_request_error(error, _option_label) from None
    settings = services.settings
    existing = _find_existing(services, options)
    current = existing or Endpoint(id="")
    model_key = options.model or current.env.get(DEPLOYED_MODEL_VARIABLE)
    if not model_key:
        raise JobError(
            "invalid_request",
            "A model is needed to choose the endpoint's GPUs and disk size. Pass --model with a model from "
            "`lorapod models`.",
        )
    model = parse_request({"model": model_key}, {}).known_model()
    catalog = services.rest.gpu_types()
    needs_sizing = current.env.get(DEPLOYED_MODEL_VARIABLE) != model_key or not current.gpu.pools

    if options.gpu:
        pools = _named_pools(catalog, options.gpu)
    elif needs_sizing:
        pools = _cheapest_pools(services, model, catalog)
    else:
        pools = current.gpu.pools
    gpu_count = options.gpu_count or current.gpu.count
    was_stock = endpoint_code.uses_stock_image(current)
    image = stock_image.own_image(options.image, stock_image.KEYWORD if was_stock else current.image, settings.image)
    min_disk_gb = disk_gb(model) if needs_sizing else 0
    if not image and (needs_sizing or not was_stock):
        min_disk_gb = disk_gb(model) + stock_image.DISK_GB
    volume = options.volume or next(iter(current.network_volumes), None)
    if options.volume:
        require_data_center(services, options.volume)
    store_url = _choose_store_url(services, options, current, volume)
    timeout_seconds = _timeout_seconds(options, current)
    price_range = _price_range(catalog, pools, gpu_count)
    keys = endpoint_keys(current.env, options.env, model=model, store_url=store_url, named_keys=options.keys)
    own_settings = {
        DEPLOYED_MODEL_VARIABLE: model_key,
        "LORAPOD_STORE": store_url,
        "LORAPOD_MAX_SECONDS": _max_seconds(current, timeout_seconds),
    }
    if price_range:
        own_settings[deployed_prices.VARIABLE] = _prices_for_workers(catalog, price_range[1], gpu_count)
    env = keys.env | own_settings | options.env
    code_store = None
    if image:
        env = {name: value for name, value in env.items() if name not in stock_image.VARIABLES}
    else:
        _require_store_key(env, store_url)
        env |= stock_image.worker_environment(store_url)
        code_store = endpoint_code.code_store(services, env, volume)
        code_store.location()  # It raises if this computer lacks the keys for a network volume.
    max_workers = options.max_workers or current.workers.get("max") or 1

    body: dict[str, Any] = {
        "name": options.name or current.name or f"lorapod-{model_key}",
        "image": image or stock_image.IMAGE,
        "gpu": {
            "pools": pools,
            "excludedTypes": _excluded_gpus(catalog, pools, current),
            "count": gpu_count,
            "minCudaVersion": CUDA_VERSION,
        },
        "disk": options.disk_gb or max(current.disk, min_disk_gb),
        "networkVolumes": [volume] if options.volume else current.network_volumes,
        "workers": {"min": 0} | current.workers | {"max": max_workers},
        "timeout": 1000 * timeout_seconds,
        "env": env,
    }
    if was_stock or not image:
        body["args"] = "" if image else stock_image.COMMAND
    if options.registry:
        body["registry"] = options.registry
    if existing:
        # RunPod refuses a minimum beside a list of versions, and setting the one does not clear the other.
        body["gpu"]["allowedCudaVersions"] = []
    else:
        body["workers"]["idleTimeout"] = 5  # An existing endpoint that scales by its request count refuses this.
        body |= {"type": "QUEUE", "scaling": {"type": "QUEUE_DELAY", "queueDelay": 4}, "flashboot": "FLASHBOOT"}

    summary = {
        "name": body["name"],
        "model": model_key,
        "image": body["image"],
        "image_advice": None if image else _image_advice(price_range, volume),
        "pools": pools,
        "gpu_count": gpu_count,
        "usd_per_hour": price_range,
        "disk_gb": body["disk"],
        "volume": volume,
        "store": store_url,
        "timeout_seconds": timeout_seconds,
        "workers": body["workers"],
        "env": sorted(env),
        "keys": keys.reasons,
    }
    return Deployment(
        existing=existing.id if existing else None,
        summary=summary,
        todo=_manual_steps(model, env, store_url),
        body=body,
        code_store=code_store,
    )


def apply_deployment(services: Services, deployment: Deployment) -> dict[str, Any]:
    """Create or update the endpoint, and return the result of the `deploy` command."""
    if deployment.code_store:
        stock_image.upload_code(services, deployment.code_store)
    if deployment.existing:
        endpoint = services.rest.update_endpoint(deployment.existing, deployment.body)
    else:
        endpoint = _create_endpoint(services, deployment.body)
    services.recent.clear()
    return {
        "status": "success",
        "endpoint": endpoint.id,
        "created": not deployment.existing,
        "console_url": f"{CONSOLE}/serverless/user/endpoint/{endpoint.id}",
        **deployment.summary,
        "todo": deployment.todo,
    }


def _option_label(field_path: str) -> str:
    option = field_path.partition("[")[0].partition(".")[0]
    flag = "--key" if option == "keys" else "--" + option.replace("_", "-")
    return option_name(field_path, flag)


def _create_endpoint(services: Services, body: dict[str, Any]) -> Endpoint:
    """Create the endpoint. If RunPod's reply is lost, look for the endpoint by name instead of creating a second."""
    try:
        return services.rest.create_endpoint(body)
    except UnreachableError as error:
        clock = services.clock
        deadline = clock.monotonic() + services.settle_seconds / 2
        while error.may_have_acted and clock.monotonic() < deadline:
            clock.sleep(services.poll_seconds)
            endpoint = _find_by_name(services, body["name"])
            if endpoint:
                return endpoint
        raise


def _find_by_name(services: Services, name: str) -> Endpoint | None:
    return next((endpoint for endpoint in services.rest.endpoints() if endpoint.name == name), None)


def _find_by_id_or_name(services: Services, id_or_name: str) -> Endpoint | None:
    try:
        endpoint = services.rest.endpoint(id_or_name)
    except RefusedError as error:
        if error.status not in (400, 422):  # A name may be refused as a malformed id.
            raise
        endpoint = None
    if endpoint:
        return endpoint
    endpoint_id = services.rest.endpoint_id_of(id_or_name)
    return services.rest.endpoint(endpoint_id) if endpoint_id else None


def _find_existing(services: Services, options: DeployOptions) -> Endpoint | None:
    """Return the endpoint to update: the one with the given id or name, or else lorapod's endpoint of the same name."""
    if options.endpoint:
        endpoint = _find_by_id_or_name(services, options.endpoint)
        if endpoint is None:
            raise JobError(
                "invalid_request",
                f"RunPod has no endpoint {options.endpoint}. Check the id or name, or leave out --endpoint to create "
                "a new endpoint.",
            )
        return endpoint

    name = options.name or f"lorapod-{options.model}"
    endpoint_id = services.rest.endpoint_id_of(name)
    if endpoint_id is None:
        return None
    endpoint = services.rest.endpoint(endpoint_id)
    if endpoint and DEPLOYED_MODEL_VARIABLE not in endpoint.env:
        raise JobError(
            "conflict",
            f"The endpoint {name} was not created by lorapod. Pass another --name, or pass --endpoint {endpoint.id} "
            "to update that endpoint anyway.",
        )
    return endpoint


def _named_pools(catalog: list[GpuType], names: list[str]) -> list[str]:
    """Return the pools that the names stand for, in order and without repeats. A GPU's name stands for its pool."""
    known_pools = {gpu.pool for gpu in catalog}
    pools = []
    for name in names:
        pool = name.upper() if name.upper() in known_pools else find_gpu(catalog, name).pool
        if not pool:
            raise JobError(
                "invalid_request",
                f"The {name} is available only for pods, not for endpoints. Choose another GPU or a GPU pool.",
            )
        if pool not in pools:
            pools.append(pool)
    return pools


def _cheapest_pools(services: Services, model: Model, catalog: list[GpuType]) -> list[str]:
    """Return the pools in which the model's preset costs least, with each pool judged by its worst GPU."""
    draft = TrainingDraft(services.settings, {"model": model.key}, None, {})
    costs: dict[str, float] = {}
    for gpu in catalog:
        spec = spec_of(gpu)
        price = price_per_hour(gpu, "serverless")
        if not (gpu.pool and spec and price):
            continue
        try:
            usd = draft.quote(assumed_machine(spec, 1), (price, None))["quote"]["usd"]
        except JobError:
            usd = math.inf  # The model does not fit this GPU.
        costs[gpu.pool] = max(costs.get(gpu.pool, 0), usd)

    lowest_cost = min(costs.values(), default=math.inf)
    if math.isinf(lowest_cost):
        raise JobError("runpod", f"RunPod lists no GPU pool that fits {model.key}. Choose a pool with --gpu.")
    cheap_pools = [pool for pool, cost in costs.items() if cost <= _MAX_COST_RATIO * lowest_cost]
    return sorted(cheap_pools, key=lambda pool: costs[pool])[:_MAX_POOLS]


def _excluded_gpus(catalog: list[GpuType], pools: list[str], current: Endpoint) -> list[str]:
    """Return the GPUs of the pools that the trainer cannot use, or that the endpoint already excludes."""
    in_pools = [gpu for gpu in catalog if gpu.pool in pools]
    return [gpu.id for gpu in in_pools if not spec_of(gpu) or gpu.id in current.gpu.excluded_types]


def _price_range(catalog: list[GpuType], pools: list[str], gpu_count: int) -> list[float] | None:
    """Return the lowest and the highest hourly price of a worker, or None if RunPod lists no price."""
    listed_prices = [price_per_hour(gpu, "serverless") for gpu in catalog if gpu.pool in pools]
    prices = [price for price in listed_prices if price]
    if not prices:
        return None
    return [gpu_count * min(prices), gpu_count * max(prices)]


def _prices_for_workers(catalog: list[GpuType], highest_worker_price: float, gpu_count: int) -> str:
    """Return the prices by which a worker keeps a cap. They cover every pool, since pools can be changed by hand."""
    listed = {gpu.id: price_per_hour(gpu, "serverless") for gpu in catalog if spec_of(gpu)}
    prices = deployed_prices.DeployedPrices(
        gpus={gpu_id: price for gpu_id, price in listed.items() if price},
        other=highest_worker_price / gpu_count,
        gpu_count=gpu_count,
        day=deployed_prices.today(),
    )
    return prices.model_dump_json()


def _choose_store_url(services: Services, options: DeployOptions, current: Endpoint, volume: str | None) -> str:
    url = options.store or current.env.get("LORAPOD_STORE") or services.settings.store
    if not url:
        url = f"{VOLUME_MOUNT}/loras" if volume else default_store_url()
    return resolve_store(services, url, volume).url


def _timeout_seconds(options: DeployOptions, current: Endpoint) -> int:
    # An endpoint that lorapod did not set up may still have RunPod's default timeout, which is too short to train.
    was_chosen = DEPLOYED_MODEL_VARIABLE in current.env or current.timeout > 1000 * _RUNPOD_DEFAULT_TIMEOUT_SECONDS
    if was_chosen and "LORAPOD_MAX_SECONDS" in current.env and not options.timeout_hours:
        seconds = current.timeout // 1000
    else:
        seconds = round(3600 * (options.timeout_hours or _DEFAULT_TIMEOUT_HOURS))
    if not 2 * TIMEOUT_MARGIN_SECONDS <= seconds <= LONGEST_SECONDS:
        raise JobError("invalid_request", "The timeout must be from 2 minutes to 7 days. Set it with --timeout-hours.")
    return seconds


def _max_seconds(current: Endpoint, timeout_seconds: int) -> str:
    """Return the workers' LORAPOD_MAX_SECONDS. A shorter one that was set by hand stays while the timeout does."""
    longest_seconds = timeout_seconds - TIMEOUT_MARGIN_SECONDS
    current_text = current.env.get("LORAPOD_MAX_SECONDS", "")
    with contextlib.suppress(ValueError):
        if current.timeout == 1000 * timeout_seconds and 0 < float(current_text) < longest_seconds:
            return current_text
    return str(longest_seconds)


def _require_store_key(env: dict[str, str], store_url: str) -> None:
    """Raise if a worker could not fetch its code. It does that before it sees a job, and so before any `s3Config`."""
    for name in store_needs(store_url):
        if not env.get(name):
            raise JobError(
                "invalid_request",
                f"The endpoint needs its own {name}, because its workers fetch lorapod's code from {store_url}. Set "
                "that key on this computer or with --env, or choose another --store. Jobs can still bring their own "
                "store and keys. For an endpoint with no keys, build lorapod's Dockerfile and pass --image.",
            )


def _image_advice(price_range: list[float] | None, volume: str | None) -> str:
    """Say what the install costs, and when the user's own image would pay."""
    if volume:
        return (
            "The first worker installs lorapod on the network volume, and later ones reuse it. An image built from "
            "lorapod's Dockerfile (--image) pays only if every second of a cold start matters."
        )
    seconds = SETUP_SECONDS + INSTALL_SECONDS
    cost = f" and {format_usd(price_range[1] * seconds / 3600)}" if price_range else ""
    return (
        f"Each new worker installs lorapod, which takes an estimated {seconds / 60:g} minutes{cost}. If you start "
        "several jobs a day, it pays to attach a --volume, or to build lorapod's Dockerfile and pass --image."
    )


def _manual_steps(model: Model, env: dict[str, str], store_url: str) -> list[str]:
    steps = [
        f"Edit the endpoint, and set its cached model to {model.repo}. RunPod's API cannot do this step. Without a "
        f"cached model, you pay for the time that each new worker takes to download {weights_gb(model):.0f} GB."
    ]
    if model.gated:
        steps.append(
            f"Accept the terms at https://huggingface.co/{model.repo}, and enter your Hugging Face token for the "
            "cached model."
        )
    if model.distilled and model.distilled.gated:
        steps.append(f"Accept the terms at https://huggingface.co/{model.distilled.repo} too. Previews use that model.")
    if not env.get("HF_TOKEN") and (model.gated or store_url.startswith("hf:")):
        steps.append("Set HF_TOKEN in the endpoint's environment. Or set it on this computer, and deploy again.")
    if store_url.startswith("s3:") and not env.get("AWS_ACCESS_KEY_ID"):
        steps.append(
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the endpoint's environment or on this computer."
        )
    if store_url.startswith(VOLUME_MOUNT) and stock_image.FIRST_STAGE_VARIABLE not in env:  # Else it has them.
        steps.append(
            "Create an S3 API key in RunPod's settings. Then set RUNPOD_S3_ACCESS_KEY_ID and "
            "RUNPOD_S3_SECRET_ACCESS_KEY on this computer."
        )
    return steps
