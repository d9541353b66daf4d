"""From a job and a machine to a plan, and to a leaner one after running out of memory."""

import math
from dataclasses import dataclass, field, replace

from lorapod.core import errors
from lorapod.core.errors import JobError
from lorapod.formats.plan import Plan
from lorapod.hardware.gpu_table import KNOWN_GPUS
from lorapod.hardware.machine import Machine, named_machine
from lorapod.hardware.nvml import GIB
from lorapod.planning import explain
from lorapod.planning.encoders import EncodingSetup, encoding_setups
from lorapod.planning.search import CostedSetup, Search
from lorapod.planning.setups import pads_text, precision_tiers
from lorapod.planning.workload import Workload

MEMORY_KEYS = ("quantize", "qtype", "quantize_te", "low_vram", "layer_offloading", "shard")


@dataclass(frozen=True, kw_only=True)
class PlanResult:
    """A plan, and what it was made from."""

    workload: Workload
    machine: Machine
    plan: Plan
    warnings: list[str] = field(default_factory=list)
    failed_encodings: int = 0  # how many of the fastest ways to encode are ruled out
    ceiling: float = math.inf  # below the budget, after running out of memory


def budget_of(machine: Machine) -> int:
    """The rest is for the CUDA context, libraries' workspaces and fragmentation."""
    return round(machine.free_bytes - min(machine.free_bytes / 6, 5 * GIB))


def make_plan(workload: Workload, machine: Machine) -> PlanResult:
    """Raises if nothing fits, with what would."""
    if fit := _best(workload, machine, budget_of(machine)):
        return fit
    # An estimate errs upwards, so a near miss is worth a try. A CPU may have swap.
    for budget in (machine.free_bytes - GIB, math.inf)[: 1 + machine.is_cpu]:
        if fit := _leanest(workload, machine, budget):
            close = f"This job needs {explain.peak_gib(fit.plan)} of the {machine.free_bytes / GIB:.1f} GiB free"
            return replace(fit, warnings=[*fit.warnings, f"{close}, and may run out: lower resolution or batch_size."])
    raise JobError("out_of_memory", _why_nothing_fits(workload, machine))


def step_down(fit: PlanResult, phase: str, step: int) -> PlanResult:
    """After `phase` ran out of memory, with `step` saved. Raises if nothing is leaner."""
    plan, machine, has_trained = fit.plan, fit.machine, step > 0
    steps_left = max(0, fit.workload.process.train.steps - step)
    # The processes are running already, and only sharded ones are started anew when they fail.
    base = fit.workload.process.model.model_copy(update={} if plan.sharded else {"shard": False})
    workload = replace(
        fit.workload,
        process=fit.workload.process.model_copy(update={"num_processes": plan.processes, "model": base}),
        steps_left=steps_left,
        precision=plan.precision if has_trained else fit.workload.precision,
    )
    if phase == "encoding":
        ways = encoding_setups(workload, machine)
        used = [(way.pixels, way.prompts, way.qtype) for way in ways].index(
            (plan.encoding_pixels, plan.encoding_prompts, plan.qtype_te)
        )
        tries = [
            _best(workload, machine, max(plan.budget_bytes, *plan.estimated_peak_bytes.values()), fit.ceiling, used + 1)
        ]
    else:
        ceilings = [share * plan.estimated_peak_bytes[phase] for share in (0.85, 0.95, 0.99)]
        budget, kept = max(plan.estimated_peak_bytes.values()), replace(workload, precision=plan.precision)
        tries = [_best(kept, machine, budget, each, fit.failed_encodings, first_tier_only=True) for each in ceilings]
        tries += (
            [] if any(tries) else [_best(workload, machine, budget, each, fit.failed_encodings) for each in ceilings]
        )
    if not (lower := next(filter(None, tries), None)):
        raise JobError("out_of_memory", errors.OUT_OF_RAM) if machine.is_cpu else errors.gpu_out_of_memory()
    note = f"Memory ran out while {phase}, so the job went on with a leaner plan."
    changed = (
        []
        if has_trained or lower.plan.precision == plan.precision
        else [explain.precision_change(plan.precision, lower.plan)]
    )
    plan = lower.plan.model_copy(update={"reasons": [note, *lower.plan.reasons]})
    return replace(lower, plan=plan, warnings=[note, *changed, *lower.warnings])


def _best(
    workload: Workload,
    machine: Machine,
    budget: float,
    ceiling: float = math.inf,
    failed_encodings: int = 0,
    *,
    first_tier_only: bool = False,
) -> PlanResult | None:
    ways = encoding_setups(workload, machine)[failed_encodings:]
    encoding = next((way for way in ways if _has_room(way, machine, budget)), None)
    search = Search(workload, machine)
    tiers = list(filter(None, precision_tiers(workload, machine)))
    for tier in tiers[: 1 if first_tier_only else None]:
        if encoding and (outcomes := search.fitting(tier, min(budget, ceiling))):
            plan = _plan_of(outcomes[0], encoding, search.blocks, workload, machine, min(budget, ceiling))
            return PlanResult(
                workload=workload,
                machine=machine,
                plan=plan.model_copy(update={"reasons": explain.reasons(plan, outcomes, workload)}),
                warnings=explain.warnings(plan, workload, machine),
                failed_encodings=failed_encodings,
                ceiling=ceiling,
            )
    return None


def _leanest(workload: Workload, machine: Machine, budget: float) -> PlanResult | None:
    fit = _best(workload, machine, budget)
    low, high = budget_of(machine), max(fit.plan.estimated_peak_bytes.values()) if fit else 0
    while fit and high - low > high / 100:
        middle = (low + high) // 2
        if leaner := _best(workload, machine, middle):
            fit, high = leaner, middle
        else:
            low = middle
    return fit


def _has_room(encoding: EncodingSetup, machine: Machine, budget: float) -> bool:
    return encoding.device_bytes <= budget and (machine.is_cpu or encoding.host_bytes <= machine.ram_bytes)


def _plan_of(
    outcome: CostedSetup, encoding: EncodingSetup, blocks: int, workload: Workload, machine: Machine, budget: float
) -> Plan:
    setup, process = outcome.setup, workload.process
    return Plan(
        device="cuda"
        if setup.processes > 1 and not machine.is_cpu
        else "cuda:0"
        if machine.device == "cuda"
        else machine.device,
        dtype=process.train.dtype,
        gpu=None if machine.is_cpu else machine.card.name,
        processes=setup.processes,
        sharded=setup.sharded,
        qtype=setup.precision.qtype,
        recovery_adapter=setup.precision.adapter,
        quantized_matmul=setup.true_products,
        qtype_te=encoding.qtype,
        blocks=blocks,
        offloaded_blocks=setup.offloaded,
        offloaded_bytes_per_step=outcome.resident.streamed * process.train.gradient_accumulation,
        idle_expert=("host" if setup.experts_share else "device") if len(workload.experts) > 1 else None,
        compile=setup.compile,
        padded_text=pads_text(workload, machine),
        gradient_checkpointing=any(each.checkpointed_blocks or each.selective_blocks for each in outcome.buckets),
        keeps_mlp_output=setup.keeps_mlp and any(each.selective_blocks for each in outcome.buckets),
        buckets=outcome.buckets,
        encoding_pixels=encoding.pixels,
        encoding_prompts=encoding.prompts,
        tiled_previews=outcome.tiled,
        budget_bytes=round(min(budget, machine.free_bytes)),
        estimated_peak_bytes={"encoding": encoding.device_bytes, **outcome.peaks},
        estimated_graph_bytes=outcome.graph_bytes,
        estimated_eager_start_bytes=outcome.eager_start_bytes,
        estimated_host_bytes=max(outcome.host_bytes, encoding.host_bytes),
        estimated_seconds_per_step=round(outcome.step_seconds, 4),
        estimated_compile_seconds=round(outcome.compile_seconds),
        estimated_capture_seconds=round(outcome.capture_seconds),
        estimated_preview_seconds=round(outcome.preview_seconds, 3),
    )


def _why_nothing_fits(workload: Workload, machine: Machine) -> str:
    def fits(workload: Workload, machine: Machine = machine) -> bool:
        return _best(workload, machine, budget_of(machine)) is not None

    process, fixes = workload.process, []
    given = [f"model.{key}" for key in MEMORY_KEYS if getattr(process.model, key) is not None]
    given += ["train.gradient_checkpointing"] * (process.train.gradient_checkpointing is not None)
    free = {
        "model": process.model.model_copy(update=dict.fromkeys(MEMORY_KEYS)),
        "train": process.train.model_copy(update={"gradient_checkpointing": None}),
    }
    if given and fits(replace(workload, process=process.model_copy(update=free))):
        fixes.append(f"leave {' and '.join(given)} to the planner")
    if workload.previews and fits(replace(workload, previews=[])):
        fixes.append("make the previews smaller")
    single = process.model_copy(update={"train": process.train.model_copy(update={"batch_size": 1})})
    if process.train.batch_size > 1 and fits(replace(workload, process=single)):
        fixes.append("lower batch_size")
    largest = max(workload.buckets, key=lambda bucket: bucket.tokens)
    sides = range(int(math.sqrt(largest.pixels) - 1) // 128 * 128, 255, -128)
    if side := next((side for side in sides if fits(workload.at_most(side, largest.frames))), None):
        fixes.append(f"lower resolution to {side}")
    shorter = [count for count in (161, 81, 49, 33, 17, 9) if count < largest.frames]
    if frames := next((count for count in shorter if fits(workload.at_most(8192, count))), None):
        fixes.append(f"lower num_frames to {frames}")
    if fits(workload, replace(machine, ram_bytes=2**50)):
        fixes.append(f"use a worker with more than {machine.ram_bytes / GIB:.0f} GiB of free RAM")
    larger = sorted(
        (card for card in KNOWN_GPUS.values() if card.vram_bytes > machine.free_bytes + GIB),
        key=lambda card: (card.vram_gib, -card.teraflops),
    )
    if card := next((card for card in larger if fits(workload, named_machine(card, 1))), None):
        fixes.append(f"take an {card.name} or a larger card")
    shape = f"{largest.size[0]}x{largest.size[1]}" + (f" with {largest.frames} frames" if largest.frames > 1 else "")
    return (
        f"{workload.model.key} at {shape} and batch_size {process.train.batch_size} does not fit the "
        f"{machine.free_bytes / GIB:.1f} GiB that are free on the {machine.card.name}: "
        f"{', or '.join(fixes) or 'lower resolution, num_frames, batch_size or lora_rank'}."
    )
