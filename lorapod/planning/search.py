"""Finding the fastest set-up that fits a memory budget."""

from collections.abc import Iterable
from dataclasses import dataclass

from lorapod.formats.plan import BucketPlan, compiles_from_shapes
from lorapod.hardware.machine import Machine
from lorapod.planning import replay, start
from lorapod.planning.allocation import Allocator, BucketChoice
from lorapod.planning.memory import MemoryModel, WeightMemory
from lorapod.planning.setups import Precision, Setup, candidate_setups, pads_text
from lorapod.planning.timing import CAPTURE_SECONDS, TimeModel
from lorapod.planning.workload import Bucket, Workload

_SAFETY = 1.005  # times each peak, for what the arithmetic leaves out
_HOPELESS_COST = 1.2  # times the best so far: from here on, offloading more blocks is not tried

# A riskier set-up has to be faster than a safer one by these margins.
_WORTH_QUANTISING = 1.05  # it changes the model a little
_HOST_RISK = 0.05  # steps that are not replayed depend on a host whose speed is not known
_BUS_RISK = 0.02  # likewise for offloading, which also pins RAM
_WORTH_COMPILING = 1.5  # it has to save this many times the wait for it


@dataclass(frozen=True, kw_only=True)
class CostedSetup:
    """A set-up that fits, with its estimated memory and time."""

    setup: Setup
    weights: WeightMemory
    buckets: list[BucketPlan]
    tiled_previews: bool
    peaks: dict[str, int]  # by phase
    graph_bytes: int
    eager_start_bytes: int | None
    host_bytes: int
    step_seconds: float
    compile_seconds: float
    capture_seconds: float
    preview_seconds: float  # of all rounds
    cost: float  # the job's seconds, weighted by the margins above

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.buckets[0].cuda_graph  # the smallest bucket is the first to get one

    @property
    def uses_checkpointing(self) -> bool:
        return any(bucket.checkpointed_blocks or bucket.selective_blocks for bucket in self.buckets)


class SetupSearch:
    def __init__(self, workload: Workload, machine: Machine) -> None:
        self._workload = workload
        self._machine = machine
        self._buckets = workload.sizes()
        if pads_text(workload, machine):
            self._buckets = [bucket.padded() for bucket in self._buckets]
        self._requires_graphs = bool(workload.process.model.cuda_graphs)
        self._memory = MemoryModel(workload)
        self._time = TimeModel(workload, machine)
        self._allocator = Allocator(workload, self._buckets, self._memory, self._time)

    def fitting(self, precisions: Iterable[Precision], budget: float) -> list[CostedSetup]:
        """Return every set-up that fits, each with its best number of offloaded blocks. The fastest comes first.

        Unless the job asks for it, a model is not quantised if it fits without offloading, and not sharded if it fits
        one GPU as it is.
        """
        fitting = []
        resident: list[Setup] = []  # those that fit unquantised and without offloading
        for precision in precisions:
            if precision.qtype and resident:
                continue
            for setups in candidate_setups(self._workload, self._machine, precision):
                tried = self._try_offloading(setups, budget / _SAFETY)
                resident += [costed.setup for costed in tried if costed.setup.is_resident_unquantised]
                if tried and self._requires_graphs and tried[-1].uses_cuda_graphs:
                    fitting.append(tried[-1])
                elif tried:
                    fitting.append(min(tried, key=_cost))
        if any(not setup.sharded for setup in resident):
            fitting = [costed for costed in fitting if not costed.setup.sharded]
        if self._requires_graphs:
            fitting = [costed for costed in fitting if costed.uses_cuda_graphs] or fitting
        return sorted(fitting, key=_cost)

    def _try_offloading(self, setups: list[Setup], budget: float) -> list[CostedSetup]:
        """Offload more and more blocks, for as long as that may help. Returns the set-ups that fit."""
        tried = []
        for setup in setups:
            costed = self._with_best_graphs(setup, budget)
            if costed is None:
                continue
            tried.append(costed)
            if self._requires_graphs and costed.uses_cuda_graphs:
                break  # offloading would rule out the graphs that were asked for
            if not costed.uses_checkpointing:
                break  # more room would not make a step faster
            if costed.cost > _HOPELESS_COST * min(map(_cost, tried)):
                break
        return tried

    def _with_best_graphs(self, setup: Setup, budget: float) -> CostedSetup | None:
        """Choose how many buckets to replay as CUDA graphs. The smallest gain the most, so they come first."""
        max_replayed = replay.max_buckets(self._workload, self._machine, setup, self._buckets)
        tried = [self._costed(setup, budget, replayed) for replayed in range(max_replayed + 1)]
        fitting = [costed for costed in tried if costed is not None]
        if not fitting:
            return None
        if self._requires_graphs:
            return fitting[-1]
        return min(fitting, key=_cost)

    def _costed(self, setup: Setup, budget: float, replayed: int) -> CostedSetup | None:
        """Plan the set-up with CUDA graphs for its smallest `replayed` buckets. Returns None if it does not fit."""
        workload = self._workload
        machine = self._machine
        weights = self._memory.weights(setup)
        local_processes = machine.ranks.local_size if machine.ranks.size > 1 else setup.processes
        host_bytes = self._memory.host_bytes(weights, local_processes)
        if machine.is_cpu:
            budget /= local_processes  # they share one memory
        elif weights.host and host_bytes > machine.ram_bytes:
            return None
        if weights.loading > budget:
            return None
        allocation = self._allocator.allocate(setup, budget, replayed)
        if allocation is None:
            return None

        plans = [self._bucket_plan(setup, choice) for choice in allocation.choices]
        step_seconds = sum(
            self._share_of_steps(bucket) * plan.estimated_seconds
            for bucket, plan in zip(self._buckets, plans, strict=True)
        )
        preview_seconds = workload.preview_rounds * sum(
            preview.count * self._time.forward_seconds(setup, weights, preview) for preview in workload.previews
        )
        preview_seconds += start.overwriting_seconds(workload)
        compile_seconds = self._compile_seconds(setup, allocation.choices)
        compile_wait = start.compile_wait(workload, machine, compile_seconds, self._time_to_precompile(setup))
        capture_seconds = replay.graph_count(workload, self._buckets[:replayed]) * CAPTURE_SECONDS
        job_seconds = self._job_seconds(
            work_seconds=workload.steps_left * step_seconds + preview_seconds,
            start_seconds=_WORTH_COMPILING * compile_wait + capture_seconds,
        )
        return CostedSetup(
            setup=setup,
            weights=weights,
            buckets=plans,
            tiled_previews=allocation.tiled_previews,
            peaks={phase: round(size * _SAFETY) for phase, size in allocation.peaks.items()},
            graph_bytes=allocation.graph_bytes,
            eager_start_bytes=self._eager_start_bytes(setup),
            host_bytes=host_bytes,
            step_seconds=step_seconds,
            compile_seconds=compile_seconds,
            capture_seconds=capture_seconds,
            preview_seconds=preview_seconds,
            cost=job_seconds * self._margin(setup, replayed),
        )

    def _bucket_plan(self, setup: Setup, choice: BucketChoice) -> BucketPlan:
        train = self._workload.process.train
        weights = self._memory.weights(setup)
        bucket = choice.bucket
        micro_batch = choice.seconds
        if train.diff_output_preservation:  # it adds the base model's prediction, and a second pass that learns it
            micro_batch = 2 * micro_batch + setup.items * self._time.forward_seconds(setup, weights, bucket)
        update = self._time.update_seconds(setup, weights, self._memory.gradient_bytes)
        return BucketPlan(
            width=bucket.size[0],
            height=bucket.size[1],
            frames=bucket.frames,
            tokens=bucket.tokens,
            checkpointed_blocks=choice.checkpointed.whole,
            selective_blocks=choice.checkpointed.selective,
            cuda_graph=choice.replayed,
            estimated_seconds=round(train.gradient_accumulation * micro_batch + update, 4),
        )

    def _compile_seconds(self, setup: Setup, choices: list[BucketChoice]) -> float:
        if not setup.compile:
            return 0
        depth = len(self._workload.architecture.blocks)
        has_selective = any(choice.checkpointed.selective for choice in choices)
        has_plain = any(choice.checkpointed.selective < depth for choice in choices)
        return self._time.compile_seconds(modes=has_selective + has_plain)

    def _time_to_precompile(self, setup: Setup) -> float:
        """Return the seconds of the start during which another process compiles. A download would add to them."""
        if not compiles_from_shapes(setup.sharded, setup.precision.adapter):
            return 0
        encoding = start.encoding_seconds(self._workload, self._machine, setup.processes)
        return encoding + start.loading_seconds(self._workload)

    def _eager_start_bytes(self, setup: Setup) -> int | None:
        """Return the peak of eager steps that run until compiling ends, unless the job file rules such steps out."""
        process = self._workload.process
        if not setup.compile or process.model.compile or process.train.gradient_checkpointing is False:
            return None
        return round(self._allocator.leanest_eager_peak(setup) * _SAFETY)

    def _job_seconds(self, *, work_seconds: float, start_seconds: float) -> float:
        """Add what compiling and capturing cost. A job that needs several attempts pays that in each."""
        limit = self._workload.process.seconds_left
        if limit is None or work_seconds <= limit or not start_seconds:
            return work_seconds + start_seconds
        limit = max(limit, 1)
        work_per_attempt = max(limit - start_seconds, 1e-3 * limit)
        return work_seconds * limit / work_per_attempt

    def _margin(self, setup: Setup, replayed: int) -> float:
        """Return the factor by which a set-up has to be faster than a safer one, to be chosen over it."""
        quantising = _WORTH_QUANTISING if setup.precision.qtype else 1
        launching = 1 + _HOST_RISK * sum(map(self._share_of_steps, self._buckets[replayed:]))
        offloading = 1 + _BUS_RISK if setup.offloaded or setup.swaps_experts else 1
        tie_breaker = 1 + setup.processes / 1000  # for fewer processes
        return quantising * launching * offloading * tie_breaker

    def _share_of_steps(self, bucket: Bucket) -> float:
        return bucket.count / sum(other.count for other in self._buckets)


def _cost(costed: CostedSetup) -> float:
    return costed.cost
