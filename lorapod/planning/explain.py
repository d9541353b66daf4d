"""A plan's reasons, and what a caller should be warned of."""

import math
from collections.abc import Callable, Iterator

from lorapod.core.qtypes import EIGHT_BIT, split_qtype
from lorapod.formats.plan import Plan
from lorapod.hardware.machine import Machine
from lorapod.hardware.nvml import GIB
from lorapod.planning import replay
from lorapod.planning.search import CostedSetup
from lorapod.planning.setups import Setup
from lorapod.planning.workload import Workload

_GRAPHS_DO_NOT_PAY = "CUDA graphs would need more memory or more time to capture than they are worth"
_FEWEST_GOOD_BITS = 5  # fewer need a recovery adapter


def reasons(plan: Plan, fitting: list[CostedSetup], workload: Workload) -> list[str]:
    """Explain each of the plan's choices in a sentence. `fitting` has all set-ups that fit, the chosen one first."""
    return [
        f"The job should need {_peak_gib(plan)} of a budget of {plan.budget_bytes / GIB:.1f} GiB.",
        f"The frozen weights are {plan.precision}: {_why_this_precision(plan, fitting, workload)}.",
        _checkpointing_reason(plan, workload),
        *_offloading_reasons(plan, fitting, workload),
        *_compiling_reasons(plan, fitting, workload),
        *_cuda_graph_reasons(plan, fitting[0].setup, workload),
        *_other_reasons(plan, workload),
    ]


def warnings(plan: Plan, workload: Workload, machine: Machine) -> list[str]:
    messages = []
    if workload.precision is not None and workload.precision != plan.precision:
        messages.append(precision_change(workload.precision, plan))
    messages += _idle_gpu_warnings(plan, workload, machine)
    messages += _quantising_warnings(plan, workload)
    messages += _unused_setting_warnings(plan, workload)
    return messages


def precision_change(before: str, plan: Plan) -> str:
    return (
        f"The frozen weights were {before} and are now {plan.precision}, as the settings or the memory demand. The "
        "LoRA continues to train against a slightly different model."
    )


def near_miss(plan: Plan, machine: Machine) -> str:
    """Warn of a plan that fits only by using the reserve."""
    return (
        f"This job needs {_peak_gib(plan)} of the {machine.free_bytes / GIB:.1f} GiB free, and may run out: "
        "lower resolution or batch_size."
    )


def _peak_gib(plan: Plan) -> str:
    return f"{max(plan.estimated_peak_bytes.values()) / GIB:.1f} GiB"


def _fastest_where(fitting: list[CostedSetup], condition: Callable[[Setup], bool]) -> CostedSetup | None:
    return next((costed for costed in fitting if condition(costed.setup)), None)


def _comparison(chosen: CostedSetup, alternative: CostedSetup | None, description: str) -> str:
    if alternative is None:
        return f"nothing fits {description}"
    return f"a step should take {chosen.step_seconds:.2f} s, and {alternative.step_seconds:.2f} s {description}"


def _why_this_precision(plan: Plan, fitting: list[CostedSetup], workload: Workload) -> str:
    config = workload.process.model
    if config.quantize is not None:
        return "model.quantize says so"
    if plan.precision == workload.precision:
        return "the job has trained that way so far"
    if plan.qtype is None:
        if any(costed.setup.is_resident_unquantised for costed in fitting):
            return "they fit"
        return "quantising would gain too little time or none"
    if plan.recovery_adapter and not config.qtype:
        return "8 bits do not fit, and the adapter was made for these weights"
    unquantised = _fastest_where(fitting, lambda setup: setup.precision.qtype is None)
    return _comparison(fitting[0], unquantised, "unquantised")


def _checkpointing_reason(plan: Plan, workload: Workload) -> str:
    setting = workload.process.train.gradient_checkpointing
    if setting:
        return "Every block is checkpointed: train.gradient_checkpointing says so."
    if setting is False:
        return "No block is checkpointed: train.gradient_checkpointing says so."
    if plan.gradient_checkpointing:
        return "Each bucket checkpoints only as many blocks as its activations demand."
    return "No block is checkpointed: all activations fit."


def _offloading_reasons(plan: Plan, fitting: list[CostedSetup], workload: Workload) -> Iterator[str]:
    config = workload.process.model
    if plan.offloaded_blocks:
        why = "model.layer_offloading says so" if config.layer_offloading else "that is the fastest way to fit the job"
        yield f"{plan.offloaded_blocks} of {plan.blocks} blocks are streamed from the host: {why}."
    if not plan.idle_expert:
        return
    if config.low_vram is not None:
        why = "model.low_vram says so"
    elif plan.gpu is None:
        why = "a CPU has one memory"
    else:
        swaps = fitting[0].setup.swaps_experts
        alternative = _fastest_where(fitting, lambda setup: setup.swaps_experts != swaps)
        why = _comparison(fitting[0], alternative, "with it on the device" if swaps else "with it on the host")
    yield f"The idle expert is on the {plan.idle_expert}: {why}."


def _compiling_reasons(plan: Plan, fitting: list[CostedSetup], workload: Workload) -> Iterator[str]:
    chosen = fitting[0]
    choice = "Blocks are compiled" if plan.compile else "Blocks are not compiled"
    alternative = _fastest_where(
        fitting, lambda setup: setup.compile != plan.compile and setup.precision == chosen.setup.precision
    )
    if workload.process.model.compile is not None:
        yield f"{choice}: model.compile says so."
    elif alternative:
        compiled, eager = (chosen, alternative) if plan.compile else (alternative, chosen)
        saved = workload.steps_left * (eager.step_seconds - compiled.step_seconds)
        yield (
            f"{choice}: that should take {compiled.compile_seconds:.0f} s, and save {saved:.0f} s over "
            f"{workload.steps_left} steps."
        )
    elif plan.gpu and not plan.compile and "float8" in (plan.qtype or ""):
        yield f"{choice}: with float8 that needs an Ada GPU or newer. qtype int8 allows it."


def _cuda_graph_reasons(plan: Plan, setup: Setup, workload: Workload) -> Iterator[str]:
    setting = workload.process.model.cuda_graphs
    replayed = [bucket.cuda_graph for bucket in plan.buckets]
    if any(replayed):
        why = "model.cuda_graphs says so" if setting else "that spares the host thousands of launches"
        yield f"Where cuda_graph is set, a step is replayed: {why}."
    if plan.gpu and setting is None and not all(replayed):
        why = replay.obstacle(workload, setup) or _GRAPHS_DO_NOT_PAY
        yield f"Where cuda_graph is not set, the host launches each kernel: {why}."


def _other_reasons(plan: Plan, workload: Workload) -> Iterator[str]:
    config = workload.process.model
    if plan.quantized_matmul:
        if config.quantized_matmul:
            why = "model.quantized_matmul says so"
        else:
            why = "the weights are 8-bit anyway, as bf16 ones do not fit the GPU"
        yield f"Matrix products are computed in 8 bits: {why}."
    if plan.processes > 1:
        sharding = ", and each holds a slice of the frozen weights" if plan.sharded else ""
        yield f"{plan.processes} processes share each batch{sharding}."
    if plan.qtype_te:
        why = "model.quantize_te says so" if config.quantize_te else "it does not fit otherwise"
        yield f"The text encoder is {plan.qtype_te}: {why}."
    if plan.tiled_previews:
        yield "Previews are decoded in tiles: whole, they do not fit beside the transformer."


def _idle_gpu_warnings(plan: Plan, workload: Workload, machine: Machine) -> Iterator[str]:
    batch_size = workload.process.train.batch_size
    gpus = max(machine.gpu_count, plan.processes)
    items_each = math.ceil(batch_size / plan.processes)
    busy = math.ceil(batch_size / items_each)
    if busy < gpus and batch_size % gpus:
        yield (
            f"batch_size {batch_size} counts over all GPUs, so it keeps only {busy} of {gpus} at work: make it a "
            f"multiple of {gpus}, and lower steps by as much."
        )


def _quantising_warnings(plan: Plan, workload: Workload) -> Iterator[str]:
    if plan.recovery_adapter:
        file = plan.recovery_adapter.rpartition("/")[2]
        if "_torchao_uint" in file and not _is_stock_recovery(workload, plan.qtype, file):
            yield f"{file} may not be made for these weights at {plan.qtype}, and would then add to their error."
    elif plan.qtype:
        _, requested_adapter = split_qtype(workload.process.model.qtype or "")
        if requested_adapter:
            yield f"The recovery adapter in qtype is left out: it would add to the error of {plan.qtype}."
        if plan.qtype not in (*EIGHT_BIT, "nf4") and int(plan.qtype[-1]) < _FEWEST_GOOD_BITS:
            yield f"{plan.qtype} with no recovery adapter changes the model noticeably."


def _is_stock_recovery(workload: Workload, qtype: str | None, file: str) -> bool:
    if workload.recovery is None:
        return False
    stock_qtype, stock_adapter = workload.recovery
    return qtype == stock_qtype and file == stock_adapter.rpartition("/")[2]


def _unused_setting_warnings(plan: Plan, workload: Workload) -> Iterator[str]:
    config = workload.process.model
    if config.qtype and config.quantize is None and not plan.qtype:
        yield "model.qtype is not used, as the weights fit unquantised: set model.quantize to insist."
    if config.layer_offloading is None and config.layer_offloading_transformer_percent < 1:
        yield "model.layer_offloading_transformer_percent is not used: it needs layer_offloading: true."
    if config.quantized_matmul and not plan.quantized_matmul:
        yield "model.quantized_matmul is not used: it needs int8 weights, or float8 ones on an Ada GPU or newer."
    if config.shard and not plan.sharded:
        yield (
            "model.shard is not used: it needs several processes, and weights that are neither quantised nor offloaded."
        )
    if config.cuda_graphs and not any(bucket.cuda_graph for bucket in plan.buckets):
        yield (
            "model.cuda_graphs is not used: it needs a GPU with memory to spare, and no offloading, sharding or "
            "dropout."
        )
