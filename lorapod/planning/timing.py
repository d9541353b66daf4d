"""How long a step should take. The launch counts are measured on the stub GPU. The rest is assumed, to rank set-ups.

A step takes about as long as the slowest of three things that overlap: the device's kernels, the host's launching of
them, and the weights' way to the device.
"""

import functools
import itertools
from dataclasses import dataclass

from lorapod.hardware.machine import Machine
from lorapod.models.architecture import Block
from lorapod.planning.memory import Resident, rows_of
from lorapod.planning.setups import Setup
from lorapod.planning.workload import Bucket, Workload

ARITHMETIC_SHARE = 0.7  # of a card's peak
_BANDWIDTH_SHARE = 0.85
_EIGHT_BIT_SPEED = 1.5  # times bf16's: the peak is twice as high, but the activations have to be rounded first
# The host's time for each launch. Compiled code launches fewer kernels, but checks its inputs at each block.
# On the stub GPU, busy cores take about 55 and 75 microseconds. A worker is taken to need two thirds of that.
_LAUNCH_SECONDS, _COMPILED_LAUNCH_SECONDS = 35e-6, 50e-6
_KERNEL_GAP_SECONDS = 2e-6  # the device's idle time between two kernels
_QUANTISED_LAUNCHES = 1.4  # times as many
_FORWARD_SHARE = 0.39  # of a step's launches, and of the bytes that they move
_COMPILED_MOVES = 0.2
_UNHIDDEN = 0.15  # of a transfer, even beside longer work
_UNHIDDEN_HOST = 0.1  # of the shorter of the host's and the device's work, as runs of small kernels drain the queue
# To compile one graph on eight cores, and to load it from the cache. On the stub GPU with two cores FLUX's two take
# about 33 s and 6 s each, but a real GPU also times the variants of each kernel.
_COLD_SECONDS, _WARM_SECONDS = 35, 7
WARM_SHARE = _WARM_SECONDS / _COLD_SECONDS
CAPTURE_SECONDS = 1.5


@dataclass(frozen=True)
class StepTime:
    device: float
    host: float
    transfer: float

    def seconds(self, *, replayed: bool = False) -> float:
        host = 0 if replayed else self.host
        unhidden = _UNHIDDEN * self.transfer + _UNHIDDEN_HOST * min(host, self.device)
        return max(self.device, host, self.transfer) + unhidden


@dataclass(frozen=True)
class _Work:
    """Of one forward pass through some blocks."""

    linear: float = 0  # FLOP
    last_product: float = 0  # the MLP's, which is a part of `linear`
    attention: float = 0
    moved: float = 0  # bytes
    launches: float = 0
    launches_compiled: float = 0
    parameters: float = 0

    def __add__(self, other: "_Work") -> "_Work":
        return _Work(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


class Timing:
    def __init__(self, workload: Workload, machine: Machine) -> None:
        self._workload, self._architecture, self._machine = workload, workload.architecture, machine
        self._first = functools.cache(self._work_of_first)

    def step(self, setup: Setup, resident: Resident, bucket: Bucket, whole: int, selective: int) -> StepTime:
        """One micro-batch."""
        first = self._first(bucket, setup.items)
        once, again, with_attention = first[-1], first[whole + selective], first[whole]
        linear = 2 * once.linear + again.linear
        if setup.keeps_mlp:
            linear -= again.last_product - with_attention.last_product
        if setup.true_products:
            linear /= _EIGHT_BIT_SPEED
        flops = linear + 3.5 * once.attention + with_attention.attention
        moved = (once.moved / _FORWARD_SHARE + again.moved) * (_COMPILED_MOVES if setup.compile else 1)
        moved += (2 * once.parameters + again.parameters) * _unpacking_bytes(setup.precision.qtype, setup.compile)
        if setup.compile:
            launches = _launches(setup, once.launches_compiled / _FORWARD_SHARE + again.launches_compiled)
            host = launches * _COMPILED_LAUNCH_SECONDS
        else:
            launches = _launches(setup, once.launches / _FORWARD_SHARE + again.launches)
            host = launches * _LAUNCH_SECONDS
        device = self._device(flops, moved) + launches * _KERNEL_GAP_SECONDS
        return StepTime(device, host, self._transfer(setup, resident, once, passes=2))

    def forward(self, setup: Setup, resident: Resident, bucket: Bucket) -> float:
        """Of a preview, which is never compiled."""
        once = self._first(bucket, 1)[-1]
        moved = once.moved + once.parameters * _unpacking_bytes(setup.precision.qtype, False)
        launches = _launches(setup, once.launches)
        device = self._device(once.linear + once.attention, moved) + launches * _KERNEL_GAP_SECONDS
        return StepTime(device, launches * _LAUNCH_SECONDS, self._transfer(setup, resident, once, 1)).seconds()

    def update(self, setup: Setup, resident: Resident, gradient_bytes: int) -> float:
        """What a step takes beside its micro-batches."""
        card, train = self._machine.card, self._workload.process.train
        optimizer = 0.01 + self._device(0, 12 * gradient_bytes)
        exchange = 2 * gradient_bytes * (1 - 1 / setup.processes) / (card.link_gb_per_second * 1e9)
        switches = train.gradient_accumulation / train.switch_boundary_every * (len(self._workload.trained) > 1)
        return optimizer + exchange + switches * resident.switched / (card.bus_gb_per_second * 1e9)

    def compiling(self, modes: int) -> float:
        """`modes` counts the ways in which blocks are run: plainly and selectively."""
        kinds = len(self._architecture.kinds)
        cold = _COLD_SECONDS * max(1.0, 8 / self._machine.cores) ** 0.5
        return kinds * modes * (_WARM_SECONDS if self._workload.compile_cached else cold)

    def _device(self, flops: float, moved: float) -> float:
        card = self._machine.card
        return flops / (card.flops * ARITHMETIC_SHARE) + moved / (card.memory_gb_per_second * 1e9 * _BANDWIDTH_SHARE)

    def _transfer(self, setup: Setup, resident: Resident, work: _Work, passes: int) -> float:
        card = self._machine.card
        if setup.sharded:
            gathered = work.parameters * self._workload.itemsize * (1 - 1 / setup.processes)
            return passes * gathered / (card.link_gb_per_second * 1e9)
        return passes * resident.streamed / 2 / (card.bus_gb_per_second * 1e9)

    def _work_of_first(self, bucket: Bucket, items: int) -> list[_Work]:
        """Of none of the blocks, of the first, of the first two, and so on."""
        blocks = [block for _, block in self._architecture.blocks]
        works = {id(block): self._work(block, bucket, items) for block in blocks}
        return list(itertools.accumulate((works[id(block)] for block in blocks), initial=_Work()))

    def _work(self, block: Block, bucket: Bucket, items: int) -> _Work:
        width, keys = self._architecture.width, bucket.tokens + bucket.text_tokens
        queries = keys if block.joint else bucket.tokens
        flops = {layer: items * 2 * layer.size * rows_of(layer, bucket) for layer in block.layers}
        return _Work(
            linear=sum(flops.values()),
            last_product=sum(count for layer, count in flops.items() if layer.out_features < layer.in_features),
            attention=items * 4 * queries * keys * width,
            moved=items * queries * width * block.moved * _FORWARD_SHARE,
            launches=block.launches * _FORWARD_SHARE,
            launches_compiled=block.launches_compiled * _FORWARD_SHARE,
            parameters=sum(layer.size for layer in block.layers),
        )


def _launches(setup: Setup, unquantised: float) -> float:
    return unquantised * (_QUANTISED_LAUNCHES if setup.precision.qtype else 1)


def _unpacking_bytes(qtype: str | None, compiled: bool) -> float:
    """Read and written for each weight, each time that it is used."""
    if qtype is None:
        return 0
    return 3 if compiled or qtype in ("int8", "qint8", "nf4") else 7 if "float8" in qtype else 20
