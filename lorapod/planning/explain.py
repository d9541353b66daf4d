"""A plan's reasons, and what a caller should be warned of."""

import math
from collections.abc import Callable

from lorapod.core.qtypes import EIGHT_BIT, split_qtype
from lorapod.formats.plan import Plan
from lorapod.hardware.machine import Machine
from lorapod.hardware.nvml import GIB
from lorapod.planning import replay
from lorapod.planning.search import CostedSetup
from lorapod.planning.setups import Setup
from lorapod.planning.workload import Workload

_GRAPHS_DO_NOT_PAY = "CUDA graphs would need more memory or more time to capture than they are worth"


def peak_gib(plan: Plan) -> str:
    return f"{max(plan.estimated_peak_bytes.values()) / GIB:.1f} GiB"


def precision_change(before: str, plan: Plan) -> str:
    return (
        f"The frozen weights were {before} and are now {plan.precision}, as the settings or the memory demand. The "
        "LoRA goes on against a slightly different model."
    )


def reasons(plan: Plan, outcomes: list[CostedSetup], workload: Workload) -> list[str]:
    """`outcomes` are all that fit, the chosen one first."""
    base, train, best = workload.process.model, workload.process.train, outcomes[0]

    def other(differs: Callable[[Setup], bool]) -> CostedSetup | None:
        return next((outcome for outcome in outcomes if differs(outcome.setup)), None)

    def against(rival: CostedSetup | None, what: str) -> str:
        if rival is None:
            return f"nothing fits {what}"
        return f"a step should take {best.step_seconds:.2f} s, and {rival.step_seconds:.2f} s {what}"

    if base.quantize is not None:
        why = "model.quantize says so"
    elif plan.precision == workload.precision:
        why = "the job has trained that way so far"
    elif plan.qtype is None:
        why = (
            "they fit"
            if other(lambda setup: setup.is_resident_unquantised)
            else "quantising would gain too little time or none"
        )
    elif plan.recovery_adapter and not base.qtype:
        why = "8 bits do not fit, and the adapter was made for these weights"
    else:
        why = against(other(lambda setup: setup.precision.qtype is None), "unquantised")
    said = [
        f"The job should need {peak_gib(plan)} of a budget of {plan.budget_bytes / GIB:.1f} GiB.",
        f"The frozen weights are {plan.precision}: {why}.",
    ]
    if train.gradient_checkpointing is not None:
        said.append(
            f"{'Every' if train.gradient_checkpointing else 'No'} block is checkpointed: "
            "train.gradient_checkpointing says so."
        )
    elif plan.gradient_checkpointing:
        said.append("Each bucket checkpoints only as many blocks as its activations demand.")
    else:
        said.append("No block is checkpointed: all activations fit.")
    if plan.offloaded_blocks:
        why = "model.layer_offloading says so" if base.layer_offloading else "no faster way makes that room"
        said.append(f"{plan.offloaded_blocks} of {plan.blocks} blocks are streamed from the host: {why}.")
    if plan.idle_expert:
        rival = other(lambda setup: setup.experts_share != best.setup.experts_share)
        elsewhere = "with it on the device" if best.setup.experts_share else "with it on the host"
        why = "model.low_vram says so" if base.low_vram is not None else against(rival, elsewhere)
        why = "a CPU has one memory" if plan.gpu is None and base.low_vram is None else why
        said.append(f"The idle expert is on the {plan.idle_expert}: {why}.")
    if base.compile is not None:
        said.append(f"Blocks are {'' if plan.compile else 'not '}compiled: model.compile says so.")
    elif rival := other(lambda setup: setup.compile != plan.compile and setup.precision == best.setup.precision):
        compiled, eager = (best, rival) if plan.compile else (rival, best)
        saved = workload.steps_left * (eager.step_seconds - compiled.step_seconds)
        said.append(
            f"Blocks are {'' if plan.compile else 'not '}compiled: that should take "
            f"{compiled.compile_seconds:.0f} s, and save {saved:.0f} s over {workload.steps_left} steps."
        )
    elif plan.gpu and not plan.compile and "float8" in (plan.qtype or ""):
        said.append("Blocks are not compiled: with float8 that needs an Ada card or newer. qtype int8 allows it.")
    if any(bucket.cuda_graph for bucket in plan.buckets):
        why = "model.cuda_graphs says so" if base.cuda_graphs else "that spares the host thousands of launches"
        said.append(f"Where cuda_graph is set, a step is replayed: {why}.")
    if plan.gpu and base.cuda_graphs is None and not all(bucket.cuda_graph for bucket in plan.buckets):
        why = replay.obstacle(workload, best.setup) or _GRAPHS_DO_NOT_PAY
        said.append(f"Where cuda_graph is not set, the host launches each kernel: {why}.")
    if plan.quantized_matmul:
        why = (
            "model.quantized_matmul says so"
            if base.quantized_matmul
            else "the weights are 8-bit anyway, as bf16 ones do not fit the GPU"
        )
        said.append(f"Matrix products are computed in 8 bits: {why}.")
    if plan.processes > 1:
        how = ", and each holds a slice of the frozen weights" if plan.sharded else ""
        said.append(f"{plan.processes} processes share each batch{how}.")
    if plan.qtype_te:
        said.append(
            f"The text encoder is {plan.qtype_te}: "
            f"{'model.quantize_te says so' if base.quantize_te else 'it does not fit otherwise'}."
        )
    if plan.tiled_previews:
        said.append("Previews are decoded in tiles: whole, they do not fit beside the transformer.")
    return said


def warnings(plan: Plan, workload: Workload, machine: Machine) -> list[str]:
    base, batch, said = workload.process.model, workload.process.train.batch_size, []
    if workload.precision not in (None, plan.precision):
        said.append(precision_change(str(workload.precision), plan))
    cards = max(machine.cards, plan.processes)
    if (busy := math.ceil(batch / math.ceil(batch / plan.processes))) < cards and batch % cards:
        said.append(
            f"batch_size {batch} counts over all cards, so it keeps only {busy} of {cards} at work: make it a multiple "
            f"of {cards}, and lower steps by as much."
        )
    adapter = split_qtype(base.qtype or "")[1]
    if plan.qtype and adapter and not plan.recovery_adapter:
        said.append(f"The recovery adapter in qtype is left out: it would add to the error of {plan.qtype}.")
    made_for = workload.recovery and (workload.recovery[0], workload.recovery[1].rpartition("/")[2])
    name = (plan.recovery_adapter or "").rpartition("/")[2]
    if "_torchao_uint" in name and (plan.qtype, name) != made_for:
        said.append(f"{name} may not be made for these weights at {plan.qtype}, and would then add to their error.")
    if plan.qtype and plan.qtype not in (*EIGHT_BIT, "nf4") and int(plan.qtype[-1]) < 5 and not plan.recovery_adapter:
        said.append(f"{plan.qtype} with no recovery adapter changes the model noticeably.")
    if base.qtype and base.quantize is None and not plan.qtype:
        said.append("model.qtype is not used, as the weights fit unquantised: set model.quantize to insist.")
    if base.layer_offloading is None and base.layer_offloading_transformer_percent < 1:
        said.append("model.layer_offloading_transformer_percent is not used: it needs layer_offloading: true.")
    unmet = {
        "quantized_matmul": (plan.quantized_matmul, "it needs int8 weights, or float8 ones on an Ada card or newer"),
        "shard": (plan.sharded, "it needs several processes, and weights that are neither quantised nor offloaded"),
        "cuda_graphs": (
            any(bucket.cuda_graph for bucket in plan.buckets),
            "it needs a GPU with memory to spare, and no offloading, sharding or dropout",
        ),
    }
    return said + [
        f"model.{key} is not used: {why}." for key, (met, why) in unmet.items() if getattr(base, key) and not met
    ]
