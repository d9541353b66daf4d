"""Creating or updating a serverless endpoint."""

import contextlib
import math
import time
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lorapod.client.container import CUDA_VERSION, disk_gb, require_image, weights_gb
from lorapod.client.offers.draft import Draft
from lorapod.client.services import Services
from lorapod.client.store_access import VOLUME, access_to, offered_store, workers_settings
from lorapod.config.request import parse_request
from lorapod.core import validation
from lorapod.core.errors import JobError
from lorapod.hardware.machine import named_machine
from lorapod.models import Model
from lorapod.runpod_api.catalog import card_of, find_gpu, hourly
from lorapod.runpod_api.http import UnreachableError
from lorapod.runpod_api.queue import LONGEST_SECONDS
from lorapod.runpod_api.rest import CONSOLE, Endpoint, GpuType

_MARGIN_SECONDS = 60
_DEFAULT_HOURS = 12
_MOST_POOLS, _DEARER = 3, 1.5  # a pool may cost that many times the cheapest, for the model's preset
_MODEL = "LORAPOD_DEPLOYED_FOR"  # which also tells our endpoints from others


class DeployOptions(validation.NullIsUnset, BaseModel):
    """What is left out keeps an existing endpoint's value."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | None = None
    endpoint: str | None = None
    name: validation.PathText | None = None
    image: validation.PathText | None = None
    registry: str | None = None
    gpu: list[str] = []  # pools or cards
    gpu_count: validation.Count | None = None
    disk_gb: validation.Count | None = None
    volume: str | None = None
    store: validation.PathText | None = None
    timeout_hours: validation.Positive | None = None
    max_workers: validation.Count | None = None
    env: dict[str, str] = Field(default={}, repr=False)


@dataclass(kw_only=True)
class Deployment:
    """What is about to be done. Nothing is billed until a job is sent."""

    existing: str | None
    summary: dict[str, Any]  # with no secret
    todo: list[str]
    body: dict[str, Any] = field(repr=False)


def plan_deployment(services: Services, **given: Any) -> Deployment:
    try:
        options = DeployOptions.model_validate(given)
    except ValidationError as error:
        raise validation.refusal(error) from None
    old = _existing(services, options)
    kept = old or Endpoint(id="")
    if not (key := options.model or kept.env.get(_MODEL)):
        raise JobError(
            "invalid_request", "The endpoint is sized for a model: pass --model. `lorapod models` lists them."
        )
    model, catalog = parse_request({"model": key}, {}).known_model(), services.rest.gpu_types()
    is_resized, count = kept.env.get(_MODEL) != key or not kept.gpu.pools, options.gpu_count or kept.gpu.count
    pools = _named_pools(catalog, options.gpu) or (
        _best_pools(services, model, catalog) if is_resized else kept.gpu.pools
    )
    volume = options.volume or next(iter(kept.network_volumes), None)
    if options.volume and services.rest.data_center_of(options.volume) is None:
        raise JobError("invalid_request", f"RunPod has no network volume {volume}: take its id from the console.")
    store = options.store or kept.env.get("LORAPOD_STORE") or services.settings.store
    store = access_to(services, store or (f"{VOLUME}/loras" if volume else offered_store()), volume).url
    is_timed = "LORAPOD_MAX_SECONDS" in kept.env and not options.timeout_hours
    seconds = kept.timeout // 1000 if is_timed else round(3600 * (options.timeout_hours or _DEFAULT_HOURS))
    if not 2 * _MARGIN_SECONDS <= seconds <= LONGEST_SECONDS:
        raise JobError("invalid_request", "The timeout must be from 2 minutes to 7 days: pass --timeout-hours.")

    secrets = {name: value for name, value in kept.env.items() if "{{" in value}
    handed = {
        name: value for name, value in workers_settings(store, secrets | options.env).items() if name not in secrets
    }
    own = {_MODEL: key, "LORAPOD_STORE": store, "LORAPOD_MAX_SECONDS": str(seconds - _MARGIN_SECONDS)}
    has_new_keys = "AWS_ACCESS_KEY_ID" in handed | options.env
    env = {name: value for name, value in kept.env.items() if not (has_new_keys and name == "AWS_SESSION_TOKEN")}
    env |= handed | own | options.env
    excluded = [
        gpu.id for gpu in catalog if gpu.pool in pools and (not card_of(gpu) or gpu.id in kept.gpu.excluded_types)
    ]
    body: dict[str, Any] = {
        "name": options.name or kept.name or f"lorapod-{key}",
        "image": options.image or kept.image or require_image(None),
        "gpu": {"pools": pools, "excludedTypes": excluded, "count": count, "minCudaVersion": CUDA_VERSION},
        "disk": options.disk_gb or max(kept.disk, disk_gb(model) if is_resized else 0),
        "networkVolumes": [volume] if options.volume else kept.network_volumes,
        "workers": {"min": 0, "idleTimeout": 5}
        | kept.workers
        | {"max": options.max_workers or kept.workers.get("max") or 1},
        "timeout": 1000 * seconds,
        "env": env,
    }
    body |= {"registry": options.registry} if options.registry else {}
    body |= (
        {} if old else {"type": "QUEUE", "scaling": {"type": "QUEUE_DELAY", "queueDelay": 4}, "flashboot": "FLASHBOOT"}
    )
    prices = [price for gpu in catalog if gpu.pool in pools and (price := hourly(gpu, "serverless"))]
    summary = {
        "name": body["name"],
        "model": key,
        "image": body["image"],
        "pools": pools,
        "gpu_count": count,
        "usd_per_hour": [count * min(prices), count * max(prices)] if prices else None,
        "disk_gb": body["disk"],
        "volume": volume,
        "store": store,
        "timeout_seconds": seconds,
        "workers": body["workers"],
        "env": sorted(env),
    }
    return Deployment(existing=old.id if old else None, summary=summary, todo=_todo(model, env, store), body=body)


def deploy(services: Services, deployment: Deployment) -> dict[str, Any]:
    rest = services.rest
    endpoint = (
        rest.update_endpoint(deployment.existing, deployment.body)
        if deployment.existing
        else _create(services, deployment)
    )
    link = f"{CONSOLE}/serverless/user/endpoint/{endpoint.id}"
    done = {"status": "success", "endpoint": endpoint.id, "created": not deployment.existing, "console_url": link}
    return done | deployment.summary | {"todo": deployment.todo}


def _create(services: Services, deployment: Deployment) -> Endpoint:
    try:
        return services.rest.create_endpoint(deployment.body)
    except UnreachableError as error:
        give_up = time.monotonic() + services.settle_seconds / 2
        while error.may_have_acted and time.monotonic() < give_up:
            time.sleep(services.poll_seconds)
            if found := [each for each in services.rest.endpoints() if each.name == deployment.body["name"]]:
                return found[0]
        raise


def _existing(services: Services, options: DeployOptions) -> Endpoint | None:
    if options.endpoint:
        if found := services.rest.endpoint(options.endpoint):
            return found
        raise JobError("invalid_request", f"RunPod has no endpoint {options.endpoint}: leave it out to create one.")
    name = options.name or f"lorapod-{options.model}"
    found = next((each for each in services.rest.endpoints() if each.name == name), None)
    found = found and services.rest.endpoint(found.id)
    if found and _MODEL not in found.env:
        raise JobError(
            "conflict", f"The endpoint {name} was not made by lorapod: pass another --name, or --endpoint {found.id}."
        )
    return found


def _named_pools(catalog: list[GpuType], names: list[str]) -> list[str]:
    known, pools = {gpu.pool for gpu in catalog}, []
    for name in names:
        if not (pool := name.upper() if name.upper() in known else find_gpu(catalog, name).pool):
            raise JobError("invalid_request", f"The {name} is only rented as a pod: name another card or a pool.")
        pools.append(pool)
    return list(dict.fromkeys(pools))


def _best_pools(services: Services, model: Model, catalog: list[GpuType]) -> list[str]:
    """By what the model's preset costs on the worst card of each."""
    draft, costs = Draft(services.settings, {"model": model.key}, None, {}), dict[str, float]()
    for gpu in catalog:
        if gpu.pool and (card := card_of(gpu)) and (price := hourly(gpu, "serverless")):
            usd = math.inf
            with contextlib.suppress(JobError):
                usd = draft.quote(named_machine(card, 1), (price, None))["quote"]["usd"]
            costs[gpu.pool] = max(costs.get(gpu.pool, 0), usd)
    if math.isinf(least := min(costs.values(), default=math.inf)):
        raise JobError("runpod", f"RunPod's catalogue has no pool that fits {model.key}: name one with --gpu.")
    return sorted((pool for pool in costs if costs[pool] <= _DEARER * least), key=costs.__getitem__)[:_MOST_POOLS]


def _todo(model: Model, env: dict[str, str], store: str) -> list[str]:
    todo = [
        f"Edit the endpoint, and set its cached model to {model.repo}. RunPod's API cannot, and without it each new "
        f"worker downloads {weights_gb(model):.0f} GB on paid time."
    ]
    if model.gated:
        todo.append(f"Accept the terms at https://huggingface.co/{model.repo}, and give the cached model a token.")
    if not env.get("HF_TOKEN") and (model.gated or store.startswith("hf:")):
        todo.append("Set HF_TOKEN in the endpoint's environment, or here, and deploy again.")
    if store.startswith("s3:") and not env.get("AWS_ACCESS_KEY_ID"):
        todo.append("Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the endpoint's environment, or here.")
    if store.startswith(VOLUME):
        todo.append(
            "Make an S3 API key in the settings, for RUNPOD_S3_ACCESS_KEY_ID and RUNPOD_S3_SECRET_ACCESS_KEY here."
        )
    return todo
