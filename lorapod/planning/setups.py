"""The candidate set-ups that a job's settings leave open. Only a setting that is absent is open."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from lorapod.core.qtypes import QTYPES, UINTS, split_qtype
from lorapod.formats.plan import OFFLOAD_BUFFERS, precision_name
from lorapod.hardware.machine import Machine
from lorapod.planning.workload import Workload

# The keys of a job file's `model` section that trade time for memory.
MEMORY_KEYS = ("quantize", "qtype", "quantize_te", "low_vram", "layer_offloading", "shard")
_MAX_WEIGHTS_SHARE = 0.75  # of a GPU's memory; with more, training has no room


@dataclass(frozen=True)
class Precision:
    """How the frozen weights are stored: their qtype, if any, and an accuracy recovery adapter for it."""

    qtype: str | None = None
    adapter: str | None = None

    @property
    def name(self) -> str:
        return precision_name(self.qtype, self.adapter)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The choices that hold for the whole run. Checkpointing and CUDA graphs are then chosen for each bucket."""

    precision: Precision
    processes: int
    items: int  # of a batch, in each process
    sharded: bool
    offloaded: int  # blocks that are streamed from the host
    swaps_experts: bool  # the idle expert waits on the host
    compile: bool
    quantized_matmul: bool
    selective: bool  # blocks may be checkpointed selectively; compiled, that takes graphs of its own
    keeps_mlp: bool  # selective blocks keep their MLP's output

    @property
    def is_resident_unquantised(self) -> bool:
        """Whether all frozen weights stay on the GPUs as they are."""
        return not (self.precision.qtype or self.offloaded or self.swaps_experts)


def pads_text(workload: Workload, machine: Machine) -> bool:
    """Return whether captions are padded to one length. On a GPU each new shape costs a cuDNN plan and a CUDA graph."""
    return workload.has_ragged_text and not machine.is_cpu


def eight_bit_qtype(machine: Machine) -> str:
    """Choose float8 where possible: it copes better with outliers, but Triton has it only from Ada on."""
    return "qfloat8" if machine.gpu.has_fp8 else "int8"


def precision_tiers(workload: Workload, machine: Machine) -> list[list[Precision]]:
    """List the precisions to try, in tiers. A later tier counts only if nothing in the earlier ones fits."""
    config = workload.process.model
    unquantised = Precision()
    quantised = _quantised_precision(workload, machine)
    if config.quantize:
        return [[quantised]]
    if config.quantize is False or config.shard:
        return [[unquantised]]

    last_resort = []
    if workload.recovery and not quantised.adapter:
        last_resort.append(Precision(*workload.recovery))
    tiers = [[unquantised]] if machine.is_cpu else [[unquantised, quantised], last_resort]
    # A resumed job keeps the precision that it has trained at, if that still fits.
    known = (unquantised, *map(Precision, QTYPES), *last_resort, quantised)
    by_name = {precision.name: precision for precision in known}
    if workload.precision in by_name:
        tiers.insert(0, [by_name[workload.precision]])
    return [tier for tier in tiers if tier]


def candidate_setups(workload: Workload, machine: Machine, precision: Precision) -> Iterator[list[Setup]]:
    """Yield every open set-up at this precision, in lists that differ only in their offloaded blocks, fewest first."""
    batch_size = workload.process.train.batch_size
    offload_counts = _offload_counts(workload, machine)
    combinations = itertools.product(
        _process_layouts(workload, machine, precision),
        _swap_options(workload, machine),
        _compile_options(workload, machine, precision),
    )
    for (processes, sharded), swaps_experts, compiled in combinations:
        if sharded and swaps_experts:
            continue
        quantized_matmul = _uses_quantized_matmul(workload, machine, precision.qtype, compiled=compiled)
        for selective, keeps_mlp in _selective_modes(workload, precision, compiled=compiled):
            yield [
                Setup(
                    precision=precision,
                    processes=processes,
                    items=math.ceil(batch_size / processes),
                    sharded=sharded,
                    offloaded=count,
                    swaps_experts=swaps_experts,
                    compile=compiled,
                    quantized_matmul=quantized_matmul,
                    selective=selective,
                    keeps_mlp=keeps_mlp,
                )
                for count in ([0] if sharded else offload_counts)
            ]


def _quantised_precision(workload: Workload, machine: Machine) -> Precision:
    """Return the precision that the weights get if they are quantised."""
    config = workload.process.model
    qtype, adapter = split_qtype(config.qtype or "")
    if qtype not in QTYPES:
        qtype = "qfloat8" if config.quantize else eight_bit_qtype(machine)
    return Precision(qtype, adapter if qtype in UINTS else None)


def _process_layouts(workload: Workload, machine: Machine, precision: Precision) -> list[tuple[int, bool]]:
    """List the open pairs of a process count and whether those processes shard the weights."""
    config = workload.process.model
    fixed_count = machine.ranks.size if machine.ranks.size > 1 else workload.process.num_processes
    max_busy = min(workload.process.train.batch_size, machine.gpu_count)
    counts = [fixed_count] if fixed_count else list(range(1, max_busy + 1))
    unsharded = [(count, False) for count in counts]
    shards = fixed_count or machine.gpu_count
    if shards <= 1 or precision.qtype or config.layer_offloading or config.low_vram:
        return unsharded
    if config.shard:
        return [(shards, True)]
    if config.shard is False or machine.is_cpu:
        return unsharded
    return [*unsharded, (shards, True)]


def _open_values(setting: bool | None, machine: Machine) -> list[bool]:
    if setting is not None:
        return [setting]
    return [False] if machine.is_cpu else [False, True]


def _offload_counts(workload: Workload, machine: Machine) -> list[int]:
    config = workload.process.model
    blocks = len(workload.architecture.blocks)
    if config.layer_offloading:
        return [math.ceil(blocks * config.layer_offloading_transformer_percent)]
    if config.layer_offloading is False or machine.is_cpu:
        return [0]
    return [0, *range(OFFLOAD_BUFFERS + 1, blocks + 1)]  # fewer would free no more than their slots take


def _swap_options(workload: Workload, machine: Machine) -> list[bool]:
    if len(workload.experts) > 1:
        return _open_values(workload.process.model.low_vram, machine)
    return [False]


def _compile_options(workload: Workload, machine: Machine, precision: Precision) -> list[bool]:
    setting = workload.process.model.compile
    if setting is None and "float8" in (precision.qtype or "") and not machine.gpu.has_fp8:
        return [False]
    return _open_values(setting, machine)


def _uses_quantized_matmul(workload: Workload, machine: Machine, qtype: str | None, *, compiled: bool) -> bool:
    """Return whether the activations are rounded to 8 bits too, so that the GPU can multiply in 8 bits."""
    if not qtype:
        return False
    has_fp8 = machine.gpu.has_fp8 or machine.is_cpu
    if not ("int8" in qtype or ("float8" in qtype and has_fp8)):
        return False
    config = workload.process.model
    if config.quantized_matmul is not None:
        return config.quantized_matmul
    # The planner only quantises what does not fit. Eagerly, rounding the activations would cost what is gained.
    is_too_large = workload.block_parameters * workload.itemsize > _MAX_WEIGHTS_SHARE * machine.free_bytes
    return compiled and not machine.is_cpu and (config.quantize is None or is_too_large)


def _selective_modes(workload: Workload, precision: Precision, *, compiled: bool) -> Iterator[tuple[bool, bool]]:
    """Yield whether blocks may be selective, and whether those then keep their MLP's output."""
    if compiled:
        yield False, False  # this spares the compiler a graph
    yield True, False
    if not (precision.qtype or workload.process.network.is_lokr):  # only then is a layer with its LoRA one product
        yield True, True
