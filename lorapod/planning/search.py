"""The fastest set-up that fits a budget."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from lorapod.formats.plan import BucketPlan, compiles_from_shapes
from lorapod.hardware.machine import Machine
from lorapod.planning import replay, start
from lorapod.planning.encoders import decoding_bytes, vae_bytes
from lorapod.planning.memory import Memory, Resident
from lorapod.planning.setups import Precision, Setup, pads_text, setups
from lorapod.planning.timing import CAPTURE_SECONDS, Timing
from lorapod.planning.workload import Bucket, Workload

_SAFETY = 1.005  # for what the arithmetic leaves out
_WORTH_QUANTISING = 1.05  # it must be this much faster, as it changes the model a little
_HOST_RISK = 0.05  # is added to steps that are not replayed, as they depend on a host whose speed is not known
_BUS_RISK = 0.02  # likewise for offloading, which also pins RAM
_WORTH_COMPILING = 1.5  # times the wait for it must come back


@dataclass(frozen=True)
class _Choice:
    bucket: Bucket
    whole: int
    selective: int
    size: int
    replayed: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class _Layout:
    choices: list[_Choice]  # one for each bucket
    tiled: bool
    peaks: dict[str, int]
    graph_bytes: int


@dataclass(frozen=True, kw_only=True)
class CostedSetup:
    setup: Setup
    resident: Resident
    buckets: list[BucketPlan]
    tiled: bool
    peaks: dict[str, int]
    graph_bytes: int
    eager_start_bytes: int | None
    host_bytes: int
    step_seconds: float
    compile_seconds: float
    capture_seconds: float
    preview_seconds: float  # of all rounds
    cost: float  # the seconds in all, weighted by the margins above


class Search:
    def __init__(self, workload: Workload, machine: Machine) -> None:
        self._workload, self._machine = workload, machine
        self._sizes = [size.padded() if pads_text(workload, machine) else size for size in workload.sizes()]
        self.blocks = len(workload.architecture.blocks)
        self._memory, self._timing = Memory(workload), Timing(workload, machine)
        self._previews = {tiled: self._preview_bytes(tiled=tiled) for tiled in (False, True)}
        self._resident = functools.cache(self._memory.resident)
        self._between_passes = max(self._memory.update, self._memory.forward(self._sizes[-1]))  # or an evaluation

    def fitting(self, precisions: Iterable[Precision], budget: float) -> list[CostedSetup]:
        """For each way to set the job up, the best number of offloaded blocks. The fastest comes first.

        Unasked, a model is not quantised if it fits without offloading, and not sharded if it fits one GPU as it is.
        """
        found = []
        fits_one_gpu = fits_unquantised = False
        for precision in precisions:
            if precision.qtype and fits_unquantised:
                continue
            for row in setups(self._workload, self._machine, precision, self.blocks):
                best = None
                for outcome in filter(None, (self._best_outcome(setup, budget / _SAFETY) for setup in row)):
                    fits_unquantised |= outcome.setup.is_resident_unquantised
                    fits_one_gpu |= outcome.setup.is_resident_unquantised and not outcome.setup.sharded
                    if self._workload.process.model.cuda_graphs and outcome.buckets[0].cuda_graph:
                        best = outcome  # offloading would rule out the graphs that were asked for
                        break
                    best = outcome if best is None or outcome.cost < best.cost else best
                    if outcome.cost > 1.2 * best.cost or not any(map(_recomputes, outcome.buckets)):
                        break
                found += [best] if best else []
        found = [outcome for outcome in found if not (fits_one_gpu and outcome.setup.sharded)]
        if self._workload.process.model.cuda_graphs:
            found = [outcome for outcome in found if outcome.buckets[0].cuda_graph] or found
        return sorted(found, key=lambda outcome: outcome.cost)

    def _best_outcome(self, setup: Setup, budget: float) -> CostedSetup | None:
        """Choose how many buckets to replay. The smallest gain the most, so they come first."""
        counts = range(replay.most_buckets(self._workload, self._machine, setup, self._sizes) + 1)
        outcomes = list(filter(None, (self._outcome(setup, budget, replayed) for replayed in counts)))
        if self._workload.process.model.cuda_graphs:
            outcomes = outcomes[-1:]
        return min(outcomes, key=lambda outcome: outcome.cost, default=None)

    def _outcome(self, setup: Setup, budget: float, replayed: int) -> CostedSetup | None:
        """Plan the set-up with CUDA graphs for its smallest `replayed` buckets. None if it does not fit."""
        workload, machine, resident = self._workload, self._machine, self._resident(setup)
        local = machine.ranks.local_size if machine.ranks.size > 1 else setup.processes
        host = self._memory.host(resident, local)
        budget /= local if machine.is_cpu else 1
        if resident.loading > budget or (host > machine.ram_bytes and resident.host and not machine.is_cpu):
            return None
        layout = self._lay_out(setup, budget, replayed)
        if layout is None:
            return None

        buckets = [self._bucket_plan(setup, choice) for choice in layout.choices]
        step = sum(
            self._share(size) * bucket.estimated_seconds for size, bucket in zip(self._sizes, buckets, strict=True)
        )
        compiling = self._compile_seconds(setup, layout.choices)
        drawing = workload.preview_rounds * sum(
            preview.count * self._timing.forward(setup, resident, preview) for preview in workload.previews
        )
        waiting = start.compile_wait(workload, machine, compiling, self._time_to_precompile(setup))
        capturing = replay.graph_count(workload, self._sizes[:replayed]) * CAPTURE_SECONDS
        cost = self._with_start(workload.steps_left * step + drawing, _WORTH_COMPILING * waiting + capturing)
        return CostedSetup(
            setup=setup,
            resident=resident,
            buckets=buckets,
            tiled=layout.tiled,
            peaks={phase: round(size * _SAFETY) for phase, size in layout.peaks.items()},
            graph_bytes=layout.graph_bytes,
            eager_start_bytes=self._eager_start_bytes(setup),
            host_bytes=host,
            step_seconds=step,
            compile_seconds=compiling,
            capture_seconds=capturing,
            preview_seconds=drawing,
            cost=cost * self._margin(setup, replayed),
        )

    def _lay_out(self, setup: Setup, budget: float, replayed: int) -> _Layout | None:
        """Share the budget among the weights, the CUDA graphs, the eager steps and the previews."""
        resident = self._resident(setup)
        weights = resident.device + resident.unpacking
        tiled = weights + self._previews[False] > budget
        previews = self._previews[tiled]
        outside_steps = max(previews, self._between_passes)

        # The graphs' pool is theirs for good. Everything that runs eagerly needs its memory beside it.
        graph_bytes = replay.fixed_bytes(self._workload, self._sizes[:replayed], self._memory.gradients)
        room = budget - weights - graph_bytes - outside_steps
        in_graphs = [self._checkpointing(setup, size, room, replayed=True) for size in self._sizes[:replayed]]
        graph_bytes += max((choice.size for choice in in_graphs if choice), default=0)
        held = weights + graph_bytes
        eager = [self._checkpointing(setup, size, budget - held, replayed=False) for size in self._sizes[replayed:]]
        choices = [choice for choice in (*in_graphs, *eager) if choice]
        if held + outside_steps > budget or len(choices) < len(self._sizes):
            return None

        training = max([self._between_passes, *(choice.size for choice in choices[replayed:])])
        peaks = {"loading": resident.loading, "training": held + training}
        if previews:
            peaks["previews"] = held + previews
        return _Layout(choices=choices, tiled=tiled, peaks=peaks, graph_bytes=graph_bytes)

    def _compile_seconds(self, setup: Setup, choices: list[_Choice]) -> float:
        if not setup.compile:
            return 0
        has_selective = any(choice.selective for choice in choices)
        has_plain = any(choice.selective < self.blocks for choice in choices)
        return self._timing.compiling(has_selective + has_plain)

    def _time_to_precompile(self, setup: Setup) -> float:
        """Return the seconds of the start during which another process compiles. A download would add to them."""
        if not compiles_from_shapes(setup.sharded, setup.precision.adapter):
            return 0
        encoding = start.encoding_seconds(self._workload, self._machine, setup.processes)
        return encoding + start.loading_seconds(self._workload)

    def _eager_start_bytes(self, setup: Setup) -> int | None:
        """Return the peak of eager steps with every block checkpointed, unless the job file rules such steps out."""
        process = self._workload.process
        if not setup.compile or process.model.compile or process.train.gradient_checkpointing is False:
            return None
        resident = self._resident(setup)
        steps = [self._memory.steps(size, setup.items, False, False)[self.blocks, 0] for size in self._sizes]
        beside_weights = max(*steps, self._between_passes)
        return round((resident.device + resident.unpacking + beside_weights) * _SAFETY)

    def _margin(self, setup: Setup, replayed: int) -> float:
        """Return the factor by which a set-up has to be faster than a safer one, to be chosen over it."""
        quantising = _WORTH_QUANTISING if setup.precision.qtype else 1
        launching = 1 + _HOST_RISK * sum(map(self._share, self._sizes[replayed:]))
        offloading = 1 + _BUS_RISK * bool(setup.offloaded or setup.experts_share)
        return quantising * launching * offloading * (1 + setup.processes / 1000)

    def _with_start(self, work_seconds: float, start_seconds: float) -> float:
        """Add what compiling and capturing cost. A job that needs several attempts pays that in each."""
        limit = self._workload.process.seconds_left
        if limit is None or work_seconds <= limit or not start_seconds:
            return work_seconds + start_seconds
        limit = max(limit, 1)
        return work_seconds * limit / max(limit - start_seconds, 1e-3 * limit)

    def _bucket_plan(self, setup: Setup, choice: _Choice) -> BucketPlan:
        train, resident, bucket = self._workload.process.train, self._resident(setup), choice.bucket
        micro_batch = choice.seconds
        if train.diff_output_preservation:  # it adds the base model's prediction, and a second pass that learns it
            micro_batch = 2 * micro_batch + setup.items * self._timing.forward(setup, resident, bucket)
        update = self._timing.update(setup, resident, self._memory.gradients)
        return BucketPlan(
            width=bucket.size[0],
            height=bucket.size[1],
            frames=bucket.frames,
            tokens=bucket.tokens,
            checkpointed_blocks=choice.whole,
            selective_blocks=choice.selective,
            cuda_graph=choice.replayed,
            estimated_seconds=round(train.gradient_accumulation * micro_batch + update, 4),
        )

    def _preview_bytes(self, *, tiled: bool) -> int:
        """The VAE stays from one preview of a round to the next."""
        workload = self._workload
        return max(
            (
                max(
                    decoding_bytes(workload, preview, tiled=tiled) + self._memory.inputs(preview),
                    self._memory.forward(preview) + vae_bytes(workload),
                )
                for preview in workload.previews
            ),
            default=0,
        )

    def _checkpointing(self, setup: Setup, bucket: Bucket, room: float, *, replayed: bool) -> _Choice | None:
        """Return the fastest way to make a pass within `room` bytes."""
        sizes = self._memory.steps(bucket, setup.items, setup.compile, setup.keeps_mlp)
        counts = range(self.blocks + 1)
        asked = self._workload.process.train.gradient_checkpointing
        ladders: list[Iterable[tuple[int, int]]] = [((n, 0) for n in counts)]
        if asked is not None:
            ladders = [[(self.blocks * asked, 0)]]
        if asked is not False and setup.selective and (setup.compile or not replayed):
            ladders += [((0, n) for n in counts)] if asked is None else []
            ladders += [((n, self.blocks - n) for n in counts)]  # every block is checkpointed, in one way or the other
        lowest = (next((pair for pair in ladder if sizes[pair] <= room), None) for ladder in ladders)
        choices = []
        for whole, selective in filter(None, dict.fromkeys(lowest)):
            pace = self._timing.step(setup, self._resident(setup), bucket, whole, selective)
            seconds = pace.seconds(replayed=replayed)
            choices.append(_Choice(bucket, whole, selective, sizes[whole, selective], replayed, seconds))
        return min(choices, key=lambda choice: choice.seconds, default=None)

    def _share(self, bucket: Bucket) -> float:
        return bucket.count / sum(size.count for size in self._sizes)


def _recomputes(bucket: BucketPlan) -> bool:
    return bucket.checkpointed_blocks + bucket.selective_blocks > 0
