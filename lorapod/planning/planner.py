"""Planning a job for a machine, and planning it again with less memory after it has run out."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from lorapod.core import errors
from lorapod.core.errors import JobError
from lorapod.formats.plan import Plan
from lorapod.hardware.machine import Machine
from lorapod.hardware.nvml import GIB
from lorapod.planning import explain
from lorapod.planning.diagnosis import why_nothing_fits
from lorapod.planning.encoders import EncodingSetup, encoding_setups
from lorapod.planning.search import CostedSetup, SetupSearch
from lorapod.planning.setups import pads_text, precision_tiers
from lorapod.planning.workload import Workload

# After running out of memory, the next plan's peak is at most one of these shares of the failed peak.
_STEP_DOWN_SHARES = (0.85, 0.95, 0.99)


@dataclass(frozen=True, kw_only=True)
class PlanResult:
    """A plan, and what it was made from."""

    workload: Workload
    machine: Machine
    plan: Plan
    warnings: list[str] = field(default_factory=list)
    failed_encodings: int = 0  # how many of the fastest ways to encode are ruled out
    ceiling: float = math.inf  # a limit below the budget, after running out of memory


def budget_of(machine: Machine) -> int:
    """Return the memory that a plan may use. The rest is for the CUDA context, workspaces and fragmentation."""
    reserve = min(machine.free_bytes / 6, 5 * GIB)
    return round(machine.free_bytes - reserve)


def make_plan(workload: Workload, machine: Machine) -> PlanResult:
    """Return the fastest plan that fits. If none does, raise a JobError that says what to change."""
    result = _fastest(workload, machine, budget_of(machine))
    if result:
        return result
    # The estimates are on the high side, so a job that needs the safety margin is still worth trying.
    result = _leanest(workload, machine, machine.free_bytes - GIB)
    if result is None and machine.is_cpu:  # it may have swap
        result = _leanest(workload, machine, math.inf)
    if result is None:
        raise JobError("out_of_memory", why_nothing_fits(workload, machine, _fits))
    return replace(result, warnings=[*result.warnings, explain.near_miss(result.plan, machine)])


def step_down(fit: PlanResult, phase: str, step: int) -> PlanResult:
    """Plan again after `phase` ran out of memory, with `step` saved. Raises if no plan is leaner."""
    workload = _remaining_workload(fit, step)
    leaner = _with_leaner_encoding(fit, workload) if phase == "encoding" else _with_lower_peak(fit, workload, phase)
    if leaner is None:
        if fit.machine.is_cpu:
            raise JobError("out_of_memory", errors.out_of_ram_message())
        raise errors.gpu_out_of_memory()

    note = f"Memory ran out while {phase}, so the job continued with a plan that needs less memory."
    warnings = [note]
    # For a job that has trained, the new plan's own warnings say this.
    if step <= 0 and leaner.plan.precision != fit.plan.precision:
        warnings.append(explain.precision_change(fit.plan.precision, leaner.plan))
    plan = leaner.plan.model_copy(update={"reasons": [note, *leaner.plan.reasons]})
    return replace(leaner, plan=plan, warnings=[*warnings, *leaner.warnings])


def _remaining_workload(failed: PlanResult, step: int) -> Workload:
    plan = failed.plan
    # The processes are running already, and only sharded ones are restarted when they fail.
    workload = failed.workload.with_settings(num_processes=plan.processes)
    if not plan.sharded:
        workload = workload.with_settings(model={"shard": False})
    return replace(
        workload,
        steps_left=max(0, workload.process.train.steps - step),
        precision=plan.precision if step > 0 else workload.precision,
    )


def _with_leaner_encoding(failed: PlanResult, workload: Workload) -> PlanResult | None:
    plan = failed.plan
    setups = [(setup.pixels, setup.prompts, setup.qtype) for setup in encoding_setups(workload, failed.machine)]
    failed_index = setups.index((plan.encoding_pixels, plan.encoding_prompts, plan.qtype_te))
    budget = max(plan.budget_bytes, _peak(plan))
    return _fastest(workload, failed.machine, budget, failed.ceiling, failed_index + 1)


def _with_lower_peak(failed: PlanResult, workload: Workload, phase: str) -> PlanResult | None:
    """Lower the peak as far as possible, and change the precision only if nothing else lowers it."""
    plan = failed.plan
    same_precision = replace(workload, precision=plan.precision)
    for candidate, first_tier_only in ((same_precision, True), (workload, False)):
        for share in _STEP_DOWN_SHARES:
            ceiling = share * plan.estimated_peak_bytes[phase]
            result = _fastest(
                candidate,
                failed.machine,
                _peak(plan),
                ceiling,
                failed.failed_encodings,
                first_tier_only=first_tier_only,
            )
            if result:
                return result
    return None


def _fastest(
    workload: Workload,
    machine: Machine,
    budget: float,
    ceiling: float = math.inf,
    failed_encodings: int = 0,
    *,
    first_tier_only: bool = False,
) -> PlanResult | None:
    """Return the fastest plan within `budget`. `ceiling` is a further limit on every phase but encoding."""
    encodings = encoding_setups(workload, machine)[failed_encodings:]
    encoding = next((setup for setup in encodings if _has_room(setup, machine, budget)), None)
    if encoding is None:
        return None
    search = SetupSearch(workload, machine)
    limit = min(budget, ceiling)
    tiers = precision_tiers(workload, machine)
    for tier in tiers[:1] if first_tier_only else tiers:
        fitting = search.fitting(tier, limit)
        if fitting:
            plan = _plan_of(fitting[0], encoding, workload, machine, limit)
            return PlanResult(
                workload=workload,
                machine=machine,
                plan=plan.model_copy(update={"reasons": explain.reasons(plan, fitting, workload)}),
                warnings=explain.warnings(plan, workload, machine),
                failed_encodings=failed_encodings,
                ceiling=ceiling,
            )
    return None


def _leanest(workload: Workload, machine: Machine, max_budget: float) -> PlanResult | None:
    """Find the plan that exceeds the usual budget the least, to within 1%, by bisection."""
    result = _fastest(workload, machine, max_budget)
    if result is None:
        return None
    too_small = budget_of(machine)
    enough = _peak(result.plan)
    while enough - too_small > enough / 100:
        middle = (too_small + enough) // 2
        leaner = _fastest(workload, machine, middle)
        if leaner:
            result = leaner
            enough = middle
        else:
            too_small = middle
    return result


def _fits(workload: Workload, machine: Machine) -> bool:
    return _fastest(workload, machine, budget_of(machine)) is not None


def _peak(plan: Plan) -> int:
    return max(plan.estimated_peak_bytes.values())


def _has_room(encoding: EncodingSetup, machine: Machine, budget: float) -> bool:
    return encoding.device_bytes <= budget and (machine.is_cpu or encoding.host_bytes <= machine.ram_bytes)


def _device_of(machine: Machine, processes: int) -> str:
    if processes > 1 and not machine.is_cpu:
        return "cuda"  # each process takes its own GPU
    if machine.device == "cuda":
        return "cuda:0"
    return machine.device


def _plan_of(chosen: CostedSetup, encoding: EncodingSetup, workload: Workload, machine: Machine, budget: float) -> Plan:
    setup = chosen.setup
    train = workload.process.train
    idle_expert: Literal["host", "device"] | None = None
    if len(workload.experts) > 1:
        idle_expert = "host" if setup.swaps_experts else "device"
    return Plan(
        device=_device_of(machine, setup.processes),
        dtype=train.dtype,
        gpu=None if machine.is_cpu else machine.gpu.name,
        processes=setup.processes,
        sharded=setup.sharded,
        qtype=setup.precision.qtype,
        recovery_adapter=setup.precision.adapter,
        quantized_matmul=setup.quantized_matmul,
        qtype_te=encoding.qtype,
        blocks=len(workload.architecture.blocks),
        offloaded_blocks=setup.offloaded,
        offloaded_bytes_per_step=chosen.weights.streamed * train.gradient_accumulation,
        idle_expert=idle_expert,
        compile=setup.compile,
        padded_text=pads_text(workload, machine),
        gradient_checkpointing=chosen.uses_checkpointing,
        keeps_mlp_output=setup.keeps_mlp and any(bucket.selective_blocks for bucket in chosen.buckets),
        buckets=chosen.buckets,
        encoding_pixels=encoding.pixels,
        encoding_prompts=encoding.prompts,
        tiled_previews=chosen.tiled_previews,
        budget_bytes=round(min(budget, machine.free_bytes)),
        estimated_peak_bytes={"encoding": encoding.device_bytes, **chosen.peaks},
        estimated_graph_bytes=chosen.graph_bytes,
        estimated_eager_start_bytes=chosen.eager_start_bytes,
        estimated_host_bytes=max(chosen.host_bytes, encoding.host_bytes),
        estimated_seconds_per_step=round(chosen.step_seconds, 4),
        estimated_compile_seconds=round(chosen.compile_seconds),
        estimated_capture_seconds=round(chosen.capture_seconds),
        estimated_preview_seconds=round(chosen.preview_seconds, 3),
    )
