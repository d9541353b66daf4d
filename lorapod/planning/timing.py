"""How long a step should take. The launch counts are measured on the stub GPU. The rest is assumed, to rank set-ups.

A step takes about as long as the slowest of three things that overlap: the device's kernels, the host's launching of
them, and the transfer of weights to the device.
"""

import functools
import itertools
from dataclasses import dataclass

from lorapod.hardware.machine import Machine
from lorapod.models.architecture import Block
from lorapod.planning.adapter_costs import layer_cost
from lorapod.planning.memory import CheckpointedBlocks, WeightMemory
from lorapod.planning.setups import Setup
from lorapod.planning.workload import Bucket, Workload

# The device
_ARITHMETIC_SHARE = 0.7  # of a GPU's peak
_BANDWIDTH_SHARE = 0.85  # of a GPU's peak bandwidth
_EIGHT_BIT_SPEED = 1.5  # times bf16's: the peak is twice as high, but the activations have to be rounded first
_KERNEL_GAP_SECONDS = 2e-6  # idle between two kernels
_COMPILED_TRAFFIC_SHARE = 0.2  # of the bytes that eager kernels move

# The host's time for each launch. Compiled code launches fewer kernels, but checks its inputs at each block.
# On the stub GPU, busy cores take about 55 and 75 microseconds. A worker is taken to need two thirds of that.
_LAUNCH_SECONDS = 35e-6
_COMPILED_LAUNCH_SECONDS = 50e-6
_QUANTISED_LAUNCH_FACTOR = 1.4

# A forward and backward pass, compared with a forward pass alone
_FORWARD_SHARE = 0.39  # of the launches, and of the bytes that they move
_LINEAR_PASSES = 2  # frozen weights need no gradient of their own
_ATTENTION_PASSES = 3.5
_ADAPTER_PASSES = 3.5

# What is not hidden by overlapping
_EXPOSED_TRANSFER_SHARE = 0.15  # of a transfer, even beside longer work
_EXPOSED_HOST_SHARE = 0.1  # of the shorter of the host's and the device's work, as small kernels drain the queue

# An optimiser update
_UPDATE_SECONDS = 0.01
_UPDATE_TRAFFIC = 12  # times the gradients' size

# To compile one graph on eight cores, and to load it from the cache. On the stub GPU with two cores FLUX's two take
# about 33 s and 6 s each, but a real GPU also times the variants of each kernel.
_COLD_SECONDS = 35
_WARM_SECONDS = 7
WARM_SHARE = _WARM_SECONDS / _COLD_SECONDS
CAPTURE_SECONDS = 1.5  # for one CUDA graph


@dataclass(frozen=True)
class StepTime:
    """A step's seconds of GPU work, host work and transfers, which overlap."""

    device: float
    host: float
    transfer: float

    def seconds(self, *, replayed: bool = False) -> float:
        """Return the time that passes. A step that is replayed as a CUDA graph does not wait for the host."""
        host = 0 if replayed else self.host
        exposed = _EXPOSED_TRANSFER_SHARE * self.transfer + _EXPOSED_HOST_SHARE * min(host, self.device)
        return max(self.device, host, self.transfer) + exposed


@dataclass(frozen=True)
class _ForwardWork:
    """The work of one forward pass through some blocks."""

    linear_flops: float = 0
    mlp_output_flops: float = 0  # a part of `linear_flops`
    attention_flops: float = 0
    adapter_seconds: float = 0  # of a LoKr's kernels, which the compiler cannot fuse
    moved_bytes: float = 0
    launches: float = 0
    launches_compiled: float = 0
    parameters: float = 0

    def __add__(self, other: "_ForwardWork") -> "_ForwardWork":
        return _ForwardWork(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


class TimeModel:
    """One workload's speed on one machine, under any set-up."""

    def __init__(self, workload: Workload, machine: Machine) -> None:
        self._workload = workload
        self._architecture = workload.architecture
        self._machine = machine
        self._cumulative_work = functools.cache(self._compute_cumulative_work)

    def micro_batch(
        self, setup: Setup, weights: WeightMemory, bucket: Bucket, checkpointed: CheckpointedBlocks
    ) -> StepTime:
        """Time one forward and backward pass."""
        work_of_first = self._cumulative_work(bucket, setup.items)
        forward = work_of_first[-1]
        repeated = work_of_first[checkpointed.whole + checkpointed.selective]
        repeated_whole = work_of_first[checkpointed.whole]  # selective blocks do not repeat their attention

        linear_flops = _LINEAR_PASSES * forward.linear_flops + repeated.linear_flops
        if setup.keeps_mlp:
            linear_flops -= repeated.mlp_output_flops - repeated_whole.mlp_output_flops
        if setup.quantized_matmul:
            linear_flops /= _EIGHT_BIT_SPEED
        flops = linear_flops + _ATTENTION_PASSES * forward.attention_flops + repeated_whole.attention_flops

        moved = forward.moved_bytes / _FORWARD_SHARE + repeated.moved_bytes
        if setup.compile:
            moved *= _COMPILED_TRAFFIC_SHARE
            launches = _launches(setup, forward.launches_compiled / _FORWARD_SHARE + repeated.launches_compiled)
            host = launches * _COMPILED_LAUNCH_SECONDS
        else:
            launches = _launches(setup, forward.launches / _FORWARD_SHARE + repeated.launches)
            host = launches * _LAUNCH_SECONDS
        weight_uses = _LINEAR_PASSES * forward.parameters + repeated.parameters
        moved += weight_uses * _unpacking_bytes(setup.precision.qtype, compiled=setup.compile)

        device = self._kernel_seconds(flops, moved) + launches * _KERNEL_GAP_SECONDS
        device += _ADAPTER_PASSES * forward.adapter_seconds + repeated.adapter_seconds
        return StepTime(device, host, self._transfer_seconds(setup, weights, forward, passes=2))

    def forward_seconds(self, setup: Setup, weights: WeightMemory, bucket: Bucket) -> float:
        """Time one item's forward pass, as in a preview. Those are never compiled."""
        work = self._cumulative_work(bucket, 1)[-1]
        moved = work.moved_bytes + work.parameters * _unpacking_bytes(setup.precision.qtype, compiled=False)
        launches = _launches(setup, work.launches)
        device = self._kernel_seconds(work.linear_flops + work.attention_flops, moved) + launches * _KERNEL_GAP_SECONDS
        device += work.adapter_seconds
        transfer = self._transfer_seconds(setup, weights, work, passes=1)
        return StepTime(device, launches * _LAUNCH_SECONDS, transfer).seconds()

    def update_seconds(self, setup: Setup, weights: WeightMemory, gradient_bytes: int) -> float:
        """Time the rest of a step: the optimiser, the exchange of gradients, and switching between experts."""
        gpu = self._machine.gpu
        train = self._workload.process.train
        optimizer = _UPDATE_SECONDS + self._kernel_seconds(0, _UPDATE_TRAFFIC * gradient_bytes)
        exchange = 2 * gradient_bytes * (1 - 1 / setup.processes) / (gpu.link_gb_per_second * 1e9)
        switches = 0.0
        if len(self._workload.trained) > 1:
            switches = train.gradient_accumulation / train.switch_boundary_every
        return optimizer + exchange + switches * weights.switched / (gpu.bus_gb_per_second * 1e9)

    def compile_seconds(self, modes: int) -> float:
        """Time the compiler. `modes` counts the ways in which blocks are run: plainly, selectively or both."""
        graphs = len(self._architecture.graphs) * modes
        if self._workload.compile_cached:
            return graphs * _WARM_SECONDS
        slowdown = max(1.0, 8 / self._machine.cores) ** 0.5
        return graphs * (_COLD_SECONDS * slowdown)

    def _kernel_seconds(self, flops: float, moved_bytes: float) -> float:
        gpu = self._machine.gpu
        computing = flops / (gpu.flops * _ARITHMETIC_SHARE)
        moving = moved_bytes / (gpu.memory_gb_per_second * 1e9 * _BANDWIDTH_SHARE)
        return computing + moving

    def _transfer_seconds(self, setup: Setup, weights: WeightMemory, work: _ForwardWork, passes: int) -> float:
        gpu = self._machine.gpu
        if setup.sharded:
            gathered = work.parameters * self._workload.itemsize * (1 - 1 / setup.processes)
            return passes * gathered / (gpu.link_gb_per_second * 1e9)
        return passes * weights.streamed / 2 / (gpu.bus_gb_per_second * 1e9)

    def _compute_cumulative_work(self, bucket: Bucket, items: int) -> list[_ForwardWork]:
        """Return a list whose entry n is the work of the first n blocks."""
        by_kind = {id(kind): self._block_work(kind, bucket, items) for kind in self._architecture.kinds}
        works = (by_kind[id(block)] for _, block in self._architecture.blocks)
        return list(itertools.accumulate(works, initial=_ForwardWork()))

    def _block_work(self, block: Block, bucket: Bucket, items: int) -> _ForwardWork:
        width = self._architecture.width
        queries = bucket.rows(block.stream)
        if not queries:  # the pass skips this block
            return _ForwardWork()
        keys = queries + bucket.text_tokens if block.has_cross_attention else queries
        flops = {layer: items * 2 * layer.size * bucket.rows(layer.stream) for layer in block.layers}
        adapter_seconds = 0.0
        adapter_launches = 0
        for layer in block.layers:
            cost = layer_cost(self._workload.process.network, layer)
            row_seconds = self._kernel_seconds(2 * cost.products, cost.moved * self._workload.itemsize)
            adapter_seconds += items * bucket.rows(layer.stream) * row_seconds
            adapter_launches += cost.launches
        return _ForwardWork(
            adapter_seconds=adapter_seconds,
            linear_flops=sum(flops.values()),
            mlp_output_flops=sum(count for layer, count in flops.items() if layer.in_features > width),
            attention_flops=items * 4 * queries * keys * width,
            moved_bytes=items * queries * width * block.moved * _FORWARD_SHARE,
            launches=block.launches * _FORWARD_SHARE + adapter_launches,
            launches_compiled=block.launches_compiled * _FORWARD_SHARE + adapter_launches,
            parameters=block.size,
        )


def _launches(setup: Setup, unquantised: float) -> float:
    if setup.precision.qtype:
        return unquantised * _QUANTISED_LAUNCH_FACTOR
    return unquantised


def _unpacking_bytes(qtype: str | None, *, compiled: bool) -> float:
    """Return the bytes that are read and written for one quantised weight, each time that it is used."""
    if qtype is None:
        return 0
    if compiled or qtype in ("int8", "qint8", "nf4"):
        return 3
    return 7 if "float8" in qtype else 20
