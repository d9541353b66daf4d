"""The choice of the GPUs to try for a pod."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lorapod.client.container import CUDA_VERSION
from lorapod.client.offers.draft import Quotable, describe_gpus
from lorapod.client.pod_options import RunPodOptions
from lorapod.client.services import Services
from lorapod.client.store_choice import require_data_center
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.core.qtypes import EIGHT_BIT
from lorapod.hardware.gpu_table import GpuSpec
from lorapod.hardware.machine import assumed_machine
from lorapod.runpod_api.catalog import find_gpu, is_in_stock, price_per_hour, spec_of
from lorapod.runpod_api.rest import GpuType, PodStock

_MAX_AUTO_GPUS = 3  # Several are chosen, so that one that sells out does not end the job.
_MAX_QUOTED_GPUS = 4  # A quote takes about half a second, so only the most promising GPUs get one.
_MAX_SCORE_RATIO = 2  # A GPU is no fallback if its score is more than this many times the best.
_MAX_CHOICE_RATIO = 1.25  # A fallback for a chosen pod takes and costs at most this many times as much.
_WAITING_USD_PER_HOUR = 1  # what an hour less of waiting is taken to be worth
_START_SECONDS = 180  # A pod is billed while it pulls its image, which no quote includes.
_WORKER_RAM_GB = 2  # for the processes beside the trainer


_Measure = Callable[[float, float], float]  # of a job's seconds and its dollars per hour; lower is better


@dataclass(frozen=True)
class _OfferedGpu:
    """A GPU that RunPod offers within the price limit."""

    spec: GpuSpec  # named with RunPod's id
    usd_per_hour: float  # for the whole pod


@dataclass(frozen=True)
class QuotedGpu:
    """A GPU that fits the job."""

    id: str  # RunPod's id for it
    plan_result: dict[str, Any]  # the `plan` action's result for it
    uses_host_ram: bool

    @property
    def seconds(self) -> float:
        return self.plan_result["quote"]["seconds"]

    @property
    def usd_per_hour(self) -> float:
        return self.plan_result["quote"]["usd_per_hour"]

    @property
    def score(self) -> float:
        return _score(self.seconds, self.usd_per_hour)

    def describe(self, count: int) -> str:
        return f"{describe_gpus(self.id, count)} at ${self.usd_per_hour:.2f} an hour"

    def ram_gb_per_gpu(self, count: int) -> int:
        """Return the RAM that the host must have, or 0 if the plan keeps no weights there."""
        plan = self.plan_result["plan"]
        if not self.uses_host_ram:
            return 0
        return math.ceil((plan["estimated_host_bytes"] / 1e9 + _WORKER_RAM_GB) / count)


def choose_gpus(services: Services, draft: Quotable, options: RunPodOptions) -> list[QuotedGpu]:
    """Return the GPUs to try, in order: those of the named ones that can be used, or else the best in stock."""
    return _choose(services, draft, options, _best_gpus)


def cheapest_and_fastest(services: Services, draft: Quotable, options: RunPodOptions) -> list[list[QuotedGpu]]:
    """Return the GPUs to try for the cheapest pod, and those for the fastest, unless it is the same.

    If the options name GPUs, those are the only choice.
    """
    gpus = _choose(services, draft, options, _cheap_or_fast_gpus)
    if options.has_named_gpus:
        return [gpus]
    cheapest = min(gpus, key=lambda gpu: (_cost(gpu.seconds, gpu.usd_per_hour), gpu.seconds))
    fastest = min(gpus, key=lambda gpu: (gpu.seconds, gpu.usd_per_hour))
    return [_with_fallbacks(first, gpus) for first in ([cheapest] if cheapest is fastest else [cheapest, fastest])]


def _with_fallbacks(first: QuotedGpu, gpus: list[QuotedGpu]) -> list[QuotedGpu]:
    """Add the GPUs that are about as good in both time and cost, for the case that the first one sells out."""

    def is_close(gpu: QuotedGpu) -> bool:
        cost_ratio = _cost(gpu.seconds, gpu.usd_per_hour) / _cost(first.seconds, first.usd_per_hour)
        return max(cost_ratio, gpu.seconds / first.seconds) <= _MAX_CHOICE_RATIO

    return [first, *(gpu for gpu in gpus if gpu is not first and is_close(gpu))][:_MAX_AUTO_GPUS]


def _choose(
    services: Services,
    draft: Quotable,
    options: RunPodOptions,
    select: Callable[[Quotable, list[GpuType], RunPodOptions], list[QuotedGpu]],
) -> list[QuotedGpu]:
    """Return the named GPUs that can be used, or else those that `select` takes from the GPUs in stock."""
    stock = PodStock(cloud=options.cloud, gpu_count=options.gpu_count, min_cuda_version=CUDA_VERSION)
    catalog = services.rest.gpu_types(stock)
    data_centers = options.data_centers
    if options.network_volume:
        data_centers = [require_data_center(services, options.network_volume)]
    in_stock = [gpu for gpu in catalog if is_in_stock(gpu, data_centers)]
    place = f" in {' or '.join(data_centers)}" if data_centers else ""

    if options.has_named_gpus:
        chosen = _named_gpus(draft, catalog, in_stock, options)
        sold_out = [gpu.id for gpu in chosen if all(other.id != gpu.id for other in in_stock)]
        if sold_out:  # They are still tried, because stock changes from minute to minute.
            draft.warnings.append(f"RunPod shows no {' and no '.join(sold_out)} in stock{place}.")
        return chosen

    best = select(draft, in_stock, options)
    if best:
        return best
    if _best_gpus(draft, catalog, options):
        raise JobError(
            "runpod", f"No GPU that fits this job within your limits is in stock{place}. Try again in a few minutes."
        )
    fix = draft.advice_to_fit()
    if options.max_price_per_gpu_hour:
        fix = "Raise max_price_per_gpu_hour"
    raise JobError("invalid_request", f"RunPod has no GPU that fits this job within your limits. {fix}.")


def _named_gpus(
    draft: Quotable, catalog: list[GpuType], in_stock: list[GpuType], options: RunPodOptions
) -> list[QuotedGpu]:
    """Quote the GPUs that the options name. One that cannot be used is a warning, unless none can be used."""
    named = [find_gpu(catalog, name) for name in options.gpu]
    distinct = {gpu.id: gpu for gpu in named}
    usable = []
    problems = []
    for gpu in distinct.values():
        try:
            usable.append(_quote(draft, _require_offered(gpu, options), options))
        except JobError as error:
            problems.append(str(error))
    if usable:
        draft.warnings += problems
        return usable

    best = _best_gpus(draft, in_stock, options)
    if best:
        problems.append(f"The best GPU within your limits is the {best[0].id}. To use it, {Advice.CHOOSE_ANY_GPU}.")
    raise JobError("invalid_request", " ".join(problems))


def _best_gpus(draft: Quotable, gpus: list[GpuType], options: RunPodOptions) -> list[QuotedGpu]:
    """Return the GPUs on which the whole job's cost and time are best."""
    ranked = _suitable_gpus(draft, gpus, options, [_score])
    return [gpu for gpu in ranked if gpu.score <= _MAX_SCORE_RATIO * ranked[0].score][:_MAX_AUTO_GPUS]


def _cheap_or_fast_gpus(draft: Quotable, gpus: list[GpuType], options: RunPodOptions) -> list[QuotedGpu]:
    return _suitable_gpus(draft, gpus, options, [_cost, lambda seconds, _: seconds])


def _suitable_gpus(
    draft: Quotable, gpus: list[GpuType], options: RunPodOptions, measures: Sequence[_Measure]
) -> list[QuotedGpu]:
    """Quote the GPUs that promise most by any of the measures. Return those with the fewest drawbacks, best first."""
    offered = []
    for gpu in gpus:
        try:
            offered.append(_require_offered(gpu, options))
        except JobError:
            continue
    quoted = _quote_most_promising(draft, offered, options, measures)
    if not quoted:
        return []

    def drawbacks(gpu: QuotedGpu) -> tuple[bool, bool]:
        is_above_cap = gpu.plan_result["quote"]["usd"] > (draft.max_cost_usd or math.inf)
        is_too_slow = gpu.seconds > (options.limit_seconds or math.inf)
        loses_quality = gpu.plan_result["plan"]["qtype"] not in (None, *EIGHT_BIT)
        return is_above_cap or is_too_slow, loses_quality

    ranked = sorted(quoted, key=lambda gpu: (drawbacks(gpu), gpu.score))
    return [gpu for gpu in ranked if drawbacks(gpu) == drawbacks(ranked[0])]


def _quote_most_promising(
    draft: Quotable, offered: list[_OfferedGpu], options: RunPodOptions, measures: Sequence[_Measure]
) -> list[QuotedGpu]:
    """Quote the largest GPU, and then those that look best when its time is scaled to their speed."""
    if not offered:
        return []
    largest, *others = sorted(offered, key=lambda gpu: (gpu.spec.is_listed, gpu.spec.vram_gib), reverse=True)
    try:
        reference = _quote(draft, largest, options)
    except JobError:
        return []
    gpu_seconds = draft.gpu_seconds(reference.plan_result)

    def rough_value(measure: _Measure, gpu: _OfferedGpu) -> float:
        slowdown = largest.spec.surest_teraflops / gpu.spec.surest_teraflops
        return measure(reference.seconds + gpu_seconds * (slowdown - 1), gpu.usd_per_hour)

    quoted: dict[str, QuotedGpu] = {}
    too_small_gib = 0.0
    for measure in measures:
        fitting = 0
        for gpu in sorted(others, key=functools.partial(rough_value, measure)):
            if fitting == _MAX_QUOTED_GPUS:
                break
            if gpu.spec.vram_gib <= too_small_gib:
                continue
            try:
                quoted[gpu.spec.name] = quoted.get(gpu.spec.name) or _quote(draft, gpu, options)
                fitting += 1
            except JobError:
                too_small_gib = gpu.spec.vram_gib
    return [reference, *quoted.values()]


def _cost(seconds: float, usd_per_hour: float) -> float:
    """Return the job's cost in dollars, as its quote shows it."""
    return seconds * usd_per_hour / 3600


def _score(seconds: float, usd_per_hour: float) -> float:
    """Return the job's cost plus the worth of the wait for it, in dollars."""
    return (seconds + _START_SECONDS) * (usd_per_hour + _WAITING_USD_PER_HOUR) / 3600


def _require_offered(gpu: GpuType, options: RunPodOptions) -> _OfferedGpu:
    price = price_per_hour(gpu, options.cloud)
    spec = spec_of(gpu)
    if price is None or spec is None:
        raise JobError("invalid_request", f"The {gpu.id} is not offered in RunPod's {options.cloud} cloud.")
    max_price = options.max_price_per_gpu_hour
    if max_price and price > max_price:
        raise JobError(
            "invalid_request",
            f"The {gpu.id} costs ${price:.2f} an hour, which is above your limit of ${max_price:.2f}.",
        )
    return _OfferedGpu(spec, price * options.gpu_count)


def _quote(draft: Quotable, gpu: _OfferedGpu, options: RunPodOptions) -> QuotedGpu:
    """Quote the job on one type of GPU. Raise if the job does not fit it."""
    machine = assumed_machine(gpu.spec, options.gpu_count)
    promised_ram_bytes = (options.min_ram_per_gpu_gb or 0) * options.gpu_count * 10**9
    machine = replace(machine, ram_bytes=max(machine.ram_bytes, promised_ram_bytes))
    plan_result = draft.quote(machine, (gpu.usd_per_hour, "runpod_catalog"))
    return QuotedGpu(gpu.spec.name, plan_result, draft.uses_host_ram(plan_result))
