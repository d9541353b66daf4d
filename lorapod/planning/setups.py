"""The set-ups that a job's settings leave open."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from lorapod.core.qtypes import QTYPES, UINTS, split_qtype
from lorapod.formats.plan import STREAM_SLOTS, precision_name
from lorapod.hardware.machine import Machine
from lorapod.planning.workload import Workload

_MOST_FOR_WEIGHTS = 0.75  # of a GPU's memory; with more, training has no room


@dataclass(frozen=True)
class Precision:
    qtype: str | None = None
    adapter: str | None = None

    @property
    def name(self) -> str:
        return precision_name(self.qtype, self.adapter)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that holds for the whole run. Checkpointing and CUDA graphs are then chosen for each bucket."""

    precision: Precision
    processes: int
    items: int  # of a batch, in each process
    sharded: bool
    offloaded: int
    experts_share: bool  # the idle one waits on the host
    compile: bool
    true_products: bool
    selective: bool  # may be used, which compiled takes graphs of its own
    keeps_mlp: bool  # in selective blocks

    @property
    def is_resident_unquantised(self) -> bool:
        """Whether all frozen weights stay on the GPUs as they are."""
        return not (self.precision.qtype or self.offloaded or self.experts_share)


def pads_text(workload: Workload, machine: Machine) -> bool:
    """On a GPU each new shape costs a cuDNN plan and a CUDA graph, so captions are padded to one length."""
    return workload.has_ragged_text and not machine.is_cpu


def uses_true_products(workload: Workload, machine: Machine, qtype: str | None, *, compiled: bool) -> bool:
    """Whether the activations are rounded to 8 bits too, so that the GPU can multiply in 8 bits."""
    base = workload.process.model
    has_fp8 = machine.card.has_fp8 or machine.is_cpu
    if not (qtype and ("int8" in qtype or ("float8" in qtype and has_fp8))):
        return False
    if base.quantized_matmul is not None:
        return base.quantized_matmul
    # The planner only quantises what does not fit. Eagerly, rounding the activations would cost what is gained.
    is_too_large = workload.block_parameters * workload.itemsize > _MOST_FOR_WEIGHTS * machine.free_bytes
    return compiled and not machine.is_cpu and (base.quantize is None or is_too_large)


def eight_bit_qtype(machine: Machine) -> str:
    """e4m3 copes better with outliers, but Triton has it only from Ada on."""
    return "qfloat8" if machine.card.has_fp8 else "int8"


def precision_tiers(workload: Workload, machine: Machine) -> list[list[Precision]]:
    """A later tier counts only if nothing in the earlier ones fits."""
    base = workload.process.model
    qtype, adapter = split_qtype(base.qtype or "")
    qtype = qtype if qtype in QTYPES else "qfloat8" if base.quantize else eight_bit_qtype(machine)
    asked = Precision(qtype, adapter if qtype in UINTS else None)
    if base.quantize is not None:
        return [[asked if base.quantize else Precision()]]
    if base.shard:
        return [[Precision()]]
    last = [Precision(*workload.recovery)] if workload.recovery and not asked.adapter else []
    tiers = [[Precision()]] if machine.is_cpu else [[Precision(), asked], last]
    known = {each.name: each for each in (Precision(), *map(Precision, QTYPES), *last, asked)}
    return [[known[workload.precision]], *tiers] if workload.precision in known else tiers


def setups(workload: Workload, machine: Machine, precision: Precision, blocks: int) -> Iterator[list[Setup]]:
    """Each list differs only in its offloaded blocks, fewest first."""
    base, batch = workload.process.model, workload.process.train.batch_size
    if fixed := (machine.ranks.size if machine.ranks.size > 1 else workload.process.num_processes):
        spreads = [(fixed, False), (fixed, True)]
    else:
        spreads = [*((count, False) for count in range(1, min(batch, machine.cards) + 1)), (machine.cards, True)]
    may_shard = spreads[-1][0] > 1 and precision.qtype is None and not (base.layer_offloading or base.low_vram)
    must_shard = may_shard and bool(base.shard)
    may_shard = may_shard and base.shard is not False and not machine.is_cpu
    spreads = [spread for spread in spreads if ((must_shard or may_shard) if spread[1] else not must_shard)]

    def open_to(setting: bool | None) -> list[bool]:
        return [setting] if setting is not None else [False] if machine.is_cpu else [False, True]

    counts = [0] if open_to(base.layer_offloading) == [False] else [0, *range(STREAM_SLOTS + 1, blocks + 1)]
    counts = [math.ceil(blocks * base.layer_offloading_transformer_percent)] if base.layer_offloading else counts
    compiles = open_to(base.compile)
    if base.compile is None and "float8" in (precision.qtype or "") and not machine.card.has_fp8:
        compiles = [False]
    shares = open_to(base.low_vram) if len(workload.experts) > 1 else [False]
    for (processes, sharded), share, compiled in itertools.product(spreads, shares, compiles):
        if sharded and share:
            continue
        for selective, keeps_mlp in _selective_modes(workload, precision, compiled=compiled):
            yield [
                Setup(
                    precision=precision,
                    processes=processes,
                    items=math.ceil(batch / processes),
                    sharded=sharded,
                    offloaded=count,
                    experts_share=share,
                    compile=compiled,
                    true_products=uses_true_products(workload, machine, precision.qtype, compiled=compiled),
                    selective=selective,
                    keeps_mlp=keeps_mlp,
                )
                for count in ([0] if sharded else counts)
            ]


def _selective_modes(workload: Workload, precision: Precision, *, compiled: bool) -> Iterator[tuple[bool, bool]]:
    """Yield whether blocks may be selective, and whether those then keep their MLP's output."""
    if compiled:
        yield False, False  # this spares the compiler a graph
    yield True, False
    if not (precision.qtype or workload.process.network.dropout):  # only then is a layer with its LoRA one product
        yield True, True
