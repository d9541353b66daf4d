"""The sentences that explain a plan's choices, and the warnings about a plan."""

import math
from collections.abc import Callable, Iterator

from lorapod.core.advice import key_or_label
from lorapod.core.qtypes import EIGHT_BIT, split_qtype
from lorapod.formats.plan import Plan
from lorapod.hardware.machine import Machine
from lorapod.hardware.nvml import GIB
from lorapod.planning import replay
from lorapod.planning.search import CostedSetup
from lorapod.planning.setups import Setup
from lorapod.planning.workload import Workload

_GRAPHS_DO_NOT_PAY = "the time that they would save is not worth their VRAM and their set-up time"
_FEWEST_GOOD_BITS = 5  # fewer need a recovery adapter


def reasons(plan: Plan, fitting: list[CostedSetup], workload: Workload) -> list[str]:
    """Explain each of the plan's choices. `fitting` has all set-ups that fit, the chosen one first."""
    return [
        f"The job should need {_peak_gib(plan)} of {_memory_name(plan)}. "
        f"The planner's limit is {plan.budget_bytes / GIB:.1f} GiB.",
        _precision_reason(plan, fitting, workload),
        _checkpointing_reason(plan, workload),
        *_offloading_reasons(plan, workload),
        *_idle_expert_reasons(plan, fitting, workload),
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
        f"The base model's precision changed from {before} to {plan.precision}, because of the job's settings or the "
        "available memory. The LoRA continues to train against a slightly different model."
    )


def near_miss(plan: Plan, machine: Machine) -> str:
    """Warn of a plan that fits only by using the safety margin."""
    return (
        f"The job may run out of memory. It needs {_peak_gib(plan)} of {_memory_name(plan)}, and "
        f"{machine.free_bytes / GIB:.1f} GiB is free. To be safe, lower {key_or_label('resolution')} or "
        f"{key_or_label('batch_size')}."
    )


def _peak_gib(plan: Plan) -> str:
    return f"{max(plan.estimated_peak_bytes.values()) / GIB:.1f} GiB"


def _memory_name(plan: Plan) -> str:
    return "VRAM" if plan.gpu else "RAM"


def _because_set(choice: str, key: str, value: bool) -> str:
    """Explain a choice that the job's own settings made."""
    return f"{choice}, because {key} is set to {str(value).lower()}."


def _fastest_where(fitting: list[CostedSetup], condition: Callable[[Setup], bool]) -> CostedSetup | None:
    return next((costed for costed in fitting if condition(costed.setup)), None)


def _compared(choice: str, chosen: CostedSetup, alternative: CostedSetup | None, description: str) -> str:
    """Explain a choice by comparing it with its alternative, which `description` names."""
    if alternative is None:
        return f"{choice}, because the job does not fit {description}."
    return (
        f"{choice}. A step should take {chosen.step_seconds:.2f} s, compared with {alternative.step_seconds:.2f} s "
        f"{description}."
    )


def _precision_reason(plan: Plan, fitting: list[CostedSetup], workload: Workload) -> str:
    config = workload.process.model
    choice = f"The base model is quantised to {plan.precision}" if plan.qtype else "The base model is not quantised"
    if config.quantize is not None:
        return _because_set(choice, "model.quantize", config.quantize)
    if plan.precision == workload.precision:
        return f"{choice}, because the job has used that precision so far."
    if plan.qtype is None:
        if any(costed.setup.is_resident_unquantised for costed in fitting):
            return f"{choice}, because there is enough {_memory_name(plan)}."
        return f"{choice}, because quantising would save little or no time."
    if plan.recovery_adapter and not config.qtype:
        return f"{choice}, because the job does not fit with 8 bits. The adapter was made for this model."
    unquantised = _fastest_where(fitting, lambda setup: setup.precision.qtype is None)
    return _compared(choice, fitting[0], unquantised, "without quantisation")


def _checkpointing_reason(plan: Plan, workload: Workload) -> str:
    setting = workload.process.train.gradient_checkpointing
    if setting is not None:
        choice = "Gradient checkpointing is on for every block" if setting else "Gradient checkpointing is off"
        return _because_set(choice, "train.gradient_checkpointing", setting)
    memory = _memory_name(plan)
    if plan.gradient_checkpointing:
        return f"Gradient checkpointing saves {memory}. It is on for only as many blocks as each image size needs."
    return f"Gradient checkpointing is off, because there is enough {memory}."


def _offloading_reasons(plan: Plan, workload: Workload) -> Iterator[str]:
    if not plan.offloaded_blocks:
        return
    choice = f"{plan.offloaded_blocks} of the base model's {plan.blocks} blocks are offloaded to RAM"
    if workload.process.model.layer_offloading:
        yield _because_set(choice, "model.layer_offloading", True)
    else:
        yield f"{choice}, because that is the fastest way to fit the job in the VRAM."


def _idle_expert_reasons(plan: Plan, fitting: list[CostedSetup], workload: Workload) -> Iterator[str]:
    if not plan.idle_expert:
        return
    setting = workload.process.model.low_vram
    swaps = fitting[0].setup.swaps_experts
    verb = "is swapped" if swaps else "is not swapped"
    choice = f"The idle one of the model's two experts {verb} out to RAM"
    alternative = _fastest_where(fitting, lambda setup: setup.swaps_experts != swaps)
    if setting is not None:
        yield _because_set(choice, "model.low_vram", setting)
    elif plan.gpu is None:
        yield "Both of the model's experts are kept in RAM, because the job runs on the CPU."
    elif swaps:
        yield _compared(choice, fitting[0], alternative, "without swapping")
    elif alternative:
        yield _compared(choice, fitting[0], alternative, "with swapping")
    else:
        yield f"{choice}, because the free RAM or the job's settings do not allow that."


def _compiling_reasons(plan: Plan, fitting: list[CostedSetup], workload: Workload) -> Iterator[str]:
    chosen = fitting[0]
    setting = workload.process.model.compile
    choice = "The model is compiled" if plan.compile else "The model is not compiled"
    alternative = _fastest_where(
        fitting, lambda setup: setup.compile != plan.compile and setup.precision == chosen.setup.precision
    )
    if setting is not None:
        yield _because_set(choice, "model.compile", setting)
    elif alternative and plan.compile:
        reason = f"{choice}. Compiling should take {_compiling_balance(chosen, alternative, workload)}."
        if plan.gpu and plan.can_precompile and not workload.compile_cached:
            reason += " Part of the compiling is done in the background, while the model loads."
        yield reason
    elif alternative:
        balance = _compiling_balance(alternative, chosen, workload)
        yield f"{choice}, because the gain is too small. Compiling would take {balance}."
    elif plan.gpu and not plan.compile and "float8" in (plan.qtype or ""):
        yield (
            f"{choice}, because compiling with float8 needs an Ada GPU or newer. To compile on this GPU, set "
            "model.qtype to int8."
        )


def _compiling_balance(compiled: CostedSetup, eager: CostedSetup, workload: Workload) -> str:
    """Describe the time that compiling takes, and the time that it saves."""
    saved = max(0, workload.steps_left * (eager.step_seconds - compiled.step_seconds))
    return f"{compiled.compile_seconds:.0f} s, and save {saved:.0f} s over {workload.steps_left} steps"


def _cuda_graph_reasons(plan: Plan, setup: Setup, workload: Workload) -> Iterator[str]:
    setting = workload.process.model.cuda_graphs
    replayed = [bucket for bucket in plan.buckets if bucket.cuda_graph]
    is_all_replayed = len(replayed) == len(plan.buckets)
    if replayed:
        choice = "CUDA graphs are used"
        if not is_all_replayed:
            choice += f" for image sizes up to {replayed[-1].width}x{replayed[-1].height}"
        if setting:
            yield _because_set(choice, "model.cuda_graphs", setting)
        else:
            yield f"{choice}, so that the GPU does not wait for the CPU during a step."
    if plan.gpu and setting is None and not is_all_replayed:
        choice = "CUDA graphs are not used for the larger image sizes" if replayed else "CUDA graphs are not used"
        yield f"{choice}, because {replay.obstacle(workload, setup) or _GRAPHS_DO_NOT_PAY}."


def _other_reasons(plan: Plan, workload: Workload) -> Iterator[str]:
    config = workload.process.model
    if plan.quantized_matmul:
        choice = "Matrix products are computed in 8 bits"
        if config.quantized_matmul:
            yield _because_set(choice, "model.quantized_matmul", True)
        else:
            yield f"{choice} for speed, because the base model is already quantised to 8 bits."
    if plan.processes > 1:
        sharding = ", and each process holds a part of the base model" if plan.sharded else ""
        yield f"Each batch is divided among {plan.processes} processes{sharding}."
    if plan.qtype_te:
        choice = f"The text encoder is quantised to {plan.qtype_te}"
        if config.quantize_te:
            yield _because_set(choice, "model.quantize_te", True)
        else:
            yield f"{choice}, because it does not fit in the VRAM otherwise."
    if plan.tiled_previews:
        yield f"Previews are decoded in tiles, because there is not enough {_memory_name(plan)} to decode them whole."


def _idle_gpu_warnings(plan: Plan, workload: Workload, machine: Machine) -> Iterator[str]:
    batch_size = workload.process.train.batch_size
    gpus = max(machine.gpu_count, plan.processes)
    items_each = math.ceil(batch_size / plan.processes)
    busy = math.ceil(batch_size / items_each)
    if busy < gpus and batch_size % gpus:
        name = key_or_label("batch_size")
        yield (
            f"{name} {batch_size} keeps only {busy} of the {gpus} GPUs busy, because each batch is divided among "
            f"them. Raise {name} to a multiple of {gpus}, and lower {key_or_label('steps')} by the same factor."
        )


def _quantising_warnings(plan: Plan, workload: Workload) -> Iterator[str]:
    if plan.recovery_adapter:
        file = plan.recovery_adapter.rpartition("/")[2]
        if "_torchao_uint" in file and not _is_stock_recovery(workload, plan.qtype, file):
            yield (
                f"The recovery adapter {file} may not have been made for this base model at {plan.qtype}. "
                "An adapter that does not match makes the quantisation error worse."
            )
    elif plan.qtype:
        _, requested_adapter = split_qtype(workload.process.model.qtype or "")
        if requested_adapter:
            yield (
                "The recovery adapter in model.qtype is not used, because it would make the quantisation error of "
                f"{plan.qtype} worse."
            )
        if plan.qtype not in (*EIGHT_BIT, "nf4") and int(plan.qtype[-1]) < _FEWEST_GOOD_BITS:
            yield (
                f"Quantising to {plan.qtype} with no recovery adapter changes the base model noticeably. "
                "Use more bits in model.qtype, or add a recovery adapter."
            )


def _is_stock_recovery(workload: Workload, qtype: str | None, file: str) -> bool:
    if workload.recovery is None:
        return False
    stock_qtype, stock_adapter = workload.recovery
    return qtype == stock_qtype and file == stock_adapter.rpartition("/")[2]


def _unused_setting_warnings(plan: Plan, workload: Workload) -> Iterator[str]:
    config = workload.process.model
    if config.qtype and config.quantize is None and not plan.qtype:
        yield (
            "model.qtype is not used, because the base model fits without quantisation. To quantise it anyway, set "
            "model.quantize to true."
        )
    if config.layer_offloading is None and config.layer_offloading_transformer_percent < 1:
        yield "model.layer_offloading_transformer_percent is not used. To use it, set model.layer_offloading to true."
    if config.quantized_matmul and not plan.quantized_matmul:
        yield (
            "model.quantized_matmul is not used. It needs a base model that is quantised to int8, or to float8 on an "
            "Ada GPU or newer."
        )
    if config.shard and not plan.sharded:
        yield (
            "model.shard is not used. It needs several training processes, and a base model that is neither quantised "
            "nor offloaded."
        )
    if config.cuda_graphs and not any(bucket.cuda_graph for bucket in plan.buckets):
        yield "model.cuda_graphs is not used. It needs a GPU with spare VRAM, and no offloading, sharding or dropout."
