"""A job's quotes on the GPUs that an endpoint's workers may have."""

import contextlib
from dataclasses import dataclass
from typing import Any

from lorapod.client.offers.draft import Quotable, describe_gpus
from lorapod.client.services import Services
from lorapod.core.errors import JobError
from lorapod.hardware.gpu_table import KNOWN_GPUS, GpuSpec
from lorapod.hardware.machine import assumed_machine
from lorapod.runpod_api import deployed_prices
from lorapod.runpod_api.catalog import gpus_of, price_per_hour, spec_of
from lorapod.runpod_api.rest import Endpoint, GpuType


@dataclass(frozen=True, kw_only=True)
class EndpointQuotes:
    plan_results: list[dict[str, Any]]  # of the GPUs that fit, in the order of the pools
    hardware: str
    highest_price: float | None  # of a worker with any of the GPUs, in dollars an hour
    are_gpus_known: bool


def quote_endpoint(services: Services, draft: Quotable, endpoint: Endpoint | None) -> EndpointQuotes:
    """Quote the job on the fastest and the slowest GPU of each pool. If the GPUs are unknown, assume an H100.

    Raises:
        JobError: The job fits none of the GPUs.
    """
    gpu_count = endpoint.gpu.count if endpoint else 1
    gpus = gpus_of(services.recent.get("GPUs", services.rest.gpu_types), endpoint) if endpoint else []
    candidates = _extremes_of_pools(gpus, gpu_count) or [(KNOWN_GPUS["H100"], None)]
    if endpoint:
        draft.warnings += _price_warnings(endpoint, gpus)

    plan_results = {}
    errors = {}
    for spec, price in candidates:
        price_source = "runpod_catalog" if price else None
        try:
            plan_results[spec.name] = draft.quote(assumed_machine(spec, gpu_count), (price, price_source))
        except JobError as error:
            errors[spec.name] = error
    if not plan_results:
        raise next(iter(errors.values()))
    if errors:
        draft.warnings.append(
            f"The job does not fit the {' or the '.join(errors)}, and fails at once on a worker that has one. To "
            "choose other pools, run `lorapod deploy` with --endpoint and --gpu."
        )

    hardware = describe_gpus(next(iter(plan_results)), gpu_count)
    if len(gpus) > 1:
        hardware += ", or another GPU from the endpoint's pools"
    prices = [price_per_hour(gpu, "serverless") for gpu in gpus]
    return EndpointQuotes(
        plan_results=list(plan_results.values()),
        hardware=hardware,
        highest_price=max((gpu_count * price for price in prices if price), default=None),
        are_gpus_known=bool(gpus),
    )


def _extremes_of_pools(gpus: list[GpuType], gpu_count: int) -> list[tuple[GpuSpec, float | None]]:
    """Return each pool's fastest and slowest GPU, with a worker's hourly price. A pool's GPUs have one price."""
    pools: dict[str | None, list[tuple[GpuSpec, float | None]]] = {}
    for gpu in gpus:
        spec = spec_of(gpu)
        assert spec is not None
        price = price_per_hour(gpu, "serverless")
        pools.setdefault(gpu.pool, []).append((spec, price * gpu_count if price else None))
    extremes = []
    for members in pools.values():
        members.sort(key=lambda member: member[0].surest_teraflops, reverse=True)
        extremes += [members[0], members[-1]]
    return list(dict.fromkeys(extremes))


def _price_warnings(endpoint: Endpoint, gpus: list[GpuType]) -> list[str]:
    """Warn if RunPod now charges more than the endpoint's workers count against a cap."""
    with contextlib.suppress(KeyError, ValueError):
        known = deployed_prices.DeployedPrices.model_validate_json(endpoint.env[deployed_prices.VARIABLE])
        if any((price_per_hour(gpu, "serverless") or 0) > known.gpu_price(gpu.id) for gpu in gpus):
            return [
                "RunPod's prices have risen since the endpoint was deployed, so its workers count too little against "
                f"a cap. Run `lorapod deploy --endpoint {endpoint.id}` to update their prices."
            ]
    return []
