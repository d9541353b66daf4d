"""The fastest set-up that fits a budget."""

from collections.abc import Iterable
from dataclasses import dataclass

from lorapod.planning.encoders import decoding_bytes, vae_bytes
from lorapod.planning.machine import Machine
from lorapod.planning.memory import Memory, Resident
from lorapod.planning.plan import MOST_GRAPHS, BucketPlan
from lorapod.planning.setups import Precision, Setup, setups
from lorapod.planning.timing import CAPTURE_SECONDS, Pace, Timing
from lorapod.planning.workload import Bucket, Workload

_SAFETY = 1.005  # for what the arithmetic leaves out
_WORTH_QUANTISING = 1.05  # it must be this much faster, as it changes the model a little
_WORTH_COMPILING = 1.5  # times its cost must come back
_KEPT_ANGLE_TABLES = 128  # by diffusers, for Qwen


@dataclass(frozen=True)
class _Choice:
    bucket: Bucket
    whole: int
    selective: int
    size: int
    pace: Pace


@dataclass(frozen=True, kw_only=True)
class Outcome:
    setup: Setup
    resident: Resident
    buckets: list[BucketPlan]
    tiled: bool
    peaks: dict[str, int]
    host_bytes: int
    step_seconds: float
    compile_seconds: float
    preview_seconds: float  # of all rounds
    cost: float  # the seconds in all, weighted by the margins above


class Search:
    def __init__(self, workload: Workload, machine: Machine) -> None:
        self._workload, self._machine, self._sizes = workload, machine, workload.sizes()
        self.blocks = len(workload.architecture.blocks)
        self._memory, self._timing = Memory(workload), Timing(workload, machine)
        self._previews = {tiled: self._preview_bytes(tiled=tiled) for tiled in (False, True)}

    def fitting(self, precisions: Iterable[Precision], budget: float) -> list[Outcome]:
        """For each way to set the job up, the best number of offloaded blocks. The fastest comes first.

        Unasked, a model that fits one card as it is does not get sharded.
        """
        found, fits_whole = [], False
        for precision in precisions:
            for row in setups(self._workload, self._machine, precision, self.blocks):
                best = None
                for outcome in filter(None, (self._outcome(setup, budget / _SAFETY) for setup in row)):
                    fits_whole = fits_whole or outcome.setup.is_whole
                    best = outcome if best is None or outcome.cost < best.cost else best
                    if outcome.cost > 1.2 * best.cost or not any(map(_recomputes, outcome.buckets)):
                        break
                found += [best] if best else []
        found = [outcome for outcome in found if not (fits_whole and outcome.setup.sharded)]
        return sorted(found, key=lambda outcome: outcome.cost)

    def _outcome(self, setup: Setup, budget: float) -> Outcome | None:
        workload, machine, resident = self._workload, self._machine, self._memory.resident(setup)
        local = machine.ranks.local_size if machine.ranks.size > 1 else setup.processes
        host, held = self._memory.host(resident, local), resident.device + resident.unpacking
        budget /= local if machine.is_cpu else 1
        if resident.loading > budget or (host > machine.ram_bytes and resident.host and not machine.is_cpu):
            return None
        tiled = held + self._previews[False] > budget
        previews = self._previews[tiled]
        choices = [self._checkpointing(setup, resident, bucket, budget - held) for bucket in self._sizes]
        chosen = [choice for choice in choices if choice]
        if held + previews > budget or len(chosen) < len(choices):
            return None
        activations = max(choice.size for choice in chosen)
        replayed = self._worth_replaying(setup, chosen, budget - held - max(activations, previews))
        held += max((choice.size + self._graph_outputs for choice in replayed), default=0)

        train = workload.process.train
        update = self._timing.update(setup, resident, self._memory.gradients)

        def micro_batch(choice: _Choice) -> float:
            """Preserving adds the base model's prediction, and a second pass that learns it."""
            seconds = choice.pace.seconds(replayed=choice in replayed)
            if train.diff_output_preservation:
                return 2 * seconds + setup.items * self._timing.forward(setup, resident, choice.bucket)
            return seconds

        buckets = [
            BucketPlan(
                width=choice.bucket.size[0],
                height=choice.bucket.size[1],
                frames=choice.bucket.frames,
                tokens=choice.bucket.tokens,
                checkpointed_blocks=choice.whole,
                selective_blocks=choice.selective,
                cuda_graph=choice in replayed,
                estimated_seconds=round(train.gradient_accumulation * micro_batch(choice) + update, 4),
            )
            for choice in chosen
        ]
        step = sum(
            self._share(size) * bucket.estimated_seconds for size, bucket in zip(self._sizes, buckets, strict=True)
        )
        modes = any(choice.selective for choice in chosen) + any(choice.selective < self.blocks for choice in chosen)
        compiling = self._timing.compiling(modes) if setup.compile else 0
        drawing = workload.preview_rounds * sum(
            preview.count * self._timing.forward(setup, resident, preview) for preview in workload.previews
        )
        cost = workload.steps_left * step + drawing
        if (limit := workload.process.seconds_left) is not None and cost > limit:  # each attempt compiles anew
            cost *= max(limit, 1) / max(limit - _WORTH_COMPILING * compiling, 1e-3 * max(limit, 1)) if compiling else 1
        else:
            cost += _WORTH_COMPILING * compiling
        peaks = {"loading": resident.loading, "training": held + activations, "previews": held + previews}
        return Outcome(
            setup=setup,
            resident=resident,
            buckets=buckets,
            tiled=tiled,
            peaks={phase: round(size * _SAFETY) for phase, size in peaks.items() if phase != "previews" or previews},
            host_bytes=host,
            step_seconds=step,
            compile_seconds=compiling,
            preview_seconds=drawing,
            cost=cost * (_WORTH_QUANTISING if setup.precision.qtype else 1) * (1 + setup.processes / 1000),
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

    def _checkpointing(self, setup: Setup, resident: Resident, bucket: Bucket, room: float) -> _Choice | None:
        sizes, counts = self._memory.steps(bucket, setup.items), range(self.blocks + 1)
        asked = self._workload.process.train.gradient_checkpointing
        ladders: list[Iterable[tuple[int, int]]] = [((n, 0) for n in counts)]
        if asked is not None:
            ladders = [[(self.blocks * asked, 0)]]
        elif setup.selective:
            ladders += [((0, n) for n in counts), ((n, self.blocks - n) for n in counts)]
        lowest = (next((pair for pair in ladder if sizes[pair] <= room), None) for ladder in ladders)
        choices = [
            _Choice(bucket, *pair, sizes[pair], self._timing.step(setup, resident, bucket, *pair))
            for pair in dict.fromkeys(lowest)
            if pair
        ]
        return min(choices, key=lambda choice: choice.pace.seconds(), default=None)

    def _worth_replaying(self, setup: Setup, choices: list[_Choice], room: float) -> list[_Choice]:
        """A graph's memory is its own, on top of what other buckets and previews need."""
        workload, asked = self._workload, self._workload.process.model.cuda_graphs
        is_fixed = not (setup.offloaded or setup.experts_share or setup.sharded or workload.process.network.dropout)
        ragged = workload.model.family == "qwen"  # each caption's length is a shape, and a batch of them has a mask
        if asked is False or self._machine.is_cpu or not is_fixed or (ragged and setup.items > 1):
            return []
        if ragged and _angle_tables(workload) > _KEPT_ANGLE_TABLES:  # one that a graph reads would be freed
            return []

        def pays(choice: _Choice) -> bool:
            gain = choice.pace.seconds() - choice.pace.seconds(replayed=True)
            shapes = choice.bucket.distinct if ragged else len(workload.buckets) / len(choices)
            steps = workload.steps_left * self._share(choice.bucket) * min(1, MOST_GRAPHS / shapes)
            return gain > 0.05 * choice.pace.seconds() and gain * steps > min(shapes, MOST_GRAPHS) * CAPTURE_SECONDS

        fits = [
            each
            for each in choices
            if each.size + self._graph_outputs <= room and (setup.compile or not each.selective)
        ]
        return [choice for choice in fits if asked or pays(choice)]

    @property
    def _graph_outputs(self) -> int:
        return self._memory.gradients * len(self._workload.trained)

    def _share(self, bucket: Bucket) -> float:
        return bucket.count / sum(size.count for size in self._sizes)


def _angle_tables(workload: Workload) -> int:
    """Qwen has one for each size of the target and of each control. A preview's controls may be of any size."""
    trained = {picture for bucket in workload.buckets for picture in enumerate((bucket.size, *bucket.controls))}
    return len(trained) + sum(1 + len(preview.controls) for preview in workload.previews)


def _recomputes(bucket: BucketPlan) -> bool:
    return bucket.checkpointed_blocks + bucket.selective_blocks > 0
