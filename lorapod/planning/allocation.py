"""Sharing a memory budget among one set-up's weights, CUDA graphs, eager steps and previews."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lorapod.planning import replay
from lorapod.planning.encoders import decoding_bytes, vae_bytes
from lorapod.planning.memory import CheckpointedBlocks, MemoryModel
from lorapod.planning.setups import Setup
from lorapod.planning.timing import TimeModel
from lorapod.planning.workload import Bucket, Workload


@dataclass(frozen=True)
class BucketChoice:
    """How one bucket's micro-batches run, and what they then take."""

    bucket: Bucket
    checkpointed: CheckpointedBlocks
    replayed: bool  # as a CUDA graph
    peak_bytes: int  # beyond the weights
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Allocation:
    choices: list[BucketChoice]  # one for each bucket
    tiled_previews: bool
    peaks: dict[str, int]  # by phase
    graph_bytes: int


class Allocator:
    def __init__(self, workload: Workload, buckets: Sequence[Bucket], memory: MemoryModel, time: TimeModel) -> None:
        """`buckets` are those that get a plan, smallest first."""
        self._workload = workload
        self._buckets = buckets
        self._memory = memory
        self._time = time
        self._depth = len(workload.architecture.blocks)
        self._whole_preview_bytes = self._preview_bytes(tiled=False)
        self._tiled_preview_bytes = self._preview_bytes(tiled=True)
        # Between two training passes comes an optimiser update or an evaluation.
        self._between_passes = max(memory.update_bytes, memory.forward_bytes(buckets[-1]))

    def allocate(self, setup: Setup, budget: float, replayed: int) -> Allocation | None:
        """Fit a set-up with CUDA graphs for its smallest `replayed` buckets. Returns None if it does not fit."""
        weights = self._memory.weights(setup)
        weight_bytes = weights.device + weights.unpacking
        tiled = weight_bytes + self._whole_preview_bytes > budget
        preview_bytes = self._tiled_preview_bytes if tiled else self._whole_preview_bytes
        if self._workload.previews_on_distilled:
            preview_bytes = max(preview_bytes, self._memory.overwriting_bytes(setup.precision))
        outside_steps = max(preview_bytes, self._between_passes)

        # The graphs never release their memory pool. Everything that runs eagerly needs its memory beside it.
        graph_bytes = replay.fixed_bytes(self._workload, self._buckets[:replayed], self._memory.gradient_bytes)
        room = budget - weight_bytes - graph_bytes - outside_steps
        in_graphs = self._choose_for_all(setup, self._buckets[:replayed], room, replayed=True)
        if in_graphs is None:
            return None
        graph_bytes += max((choice.peak_bytes for choice in in_graphs), default=0)
        held = weight_bytes + graph_bytes
        if held + outside_steps > budget:
            return None
        eager = self._choose_for_all(setup, self._buckets[replayed:], budget - held, replayed=False)
        if eager is None:
            return None

        training_bytes = max([self._between_passes, *(choice.peak_bytes for choice in eager)])
        peaks = {"loading": weights.loading, "training": held + training_bytes}
        if preview_bytes:
            peaks["previews"] = held + preview_bytes
        return Allocation(choices=[*in_graphs, *eager], tiled_previews=tiled, peaks=peaks, graph_bytes=graph_bytes)

    def leanest_eager_peak(self, setup: Setup) -> int:
        """Return the peak of uncompiled steps with every block checkpointed, with the weights."""
        weights = self._memory.weights(setup)
        steps = [
            self._memory.step_peaks(bucket, setup.items, compiled=False, keeps_mlp=False)[self._depth, 0]
            for bucket in self._buckets
        ]
        return weights.device + weights.unpacking + max(*steps, self._between_passes)

    def _choose_for_all(
        self, setup: Setup, buckets: Sequence[Bucket], room: float, *, replayed: bool
    ) -> list[BucketChoice] | None:
        choices = []
        for bucket in buckets:
            choice = self._choose_checkpointing(setup, bucket, room, replayed=replayed)
            if choice is None:
                return None
            choices.append(choice)
        return choices

    def _choose_checkpointing(
        self, setup: Setup, bucket: Bucket, room: float, *, replayed: bool
    ) -> BucketChoice | None:
        """Return the fastest way to run a micro-batch within `room` bytes."""
        peaks = self._memory.step_peaks(bucket, setup.items, compiled=setup.compile, keeps_mlp=setup.keeps_mlp)
        weights = self._memory.weights(setup)
        choices = []
        for sequence in self._checkpointing_sequences(setup, replayed=replayed):
            first_to_fit = next((counts for counts in sequence if peaks[counts] <= room), None)
            if first_to_fit is not None:
                checkpointed = CheckpointedBlocks(*first_to_fit)
                seconds = self._time.micro_batch(setup, weights, bucket, checkpointed).seconds(replayed=replayed)
                choices.append(BucketChoice(bucket, checkpointed, replayed, peaks[checkpointed], seconds))
        return min(choices, key=lambda choice: choice.seconds, default=None)

    def _checkpointing_sequences(self, setup: Setup, *, replayed: bool) -> list[Iterable[tuple[int, int]]]:
        """List sequences of (whole, selective) counts. Along each, steps get leaner and slower."""
        setting = self._workload.process.train.gradient_checkpointing
        if setting is False:
            return [[(0, 0)]]
        counts = range(self._depth + 1)
        only_whole = ((count, 0) for count in counts)
        only_selective = ((0, count) for count in counts)
        every_block = ((count, self._depth - count) for count in counts)
        may_be_selective = setup.selective and (setup.compile or not replayed)
        if setting:
            all_whole = [(self._depth, 0)]
            if may_be_selective:
                return [all_whole, every_block]
            return [all_whole]
        if may_be_selective:
            return [only_whole, only_selective, every_block]
        return [only_whole]

    def _preview_bytes(self, *, tiled: bool) -> int:
        """Return the peak of a round of previews, beyond the weights. The VAE stays loaded for the whole round."""
        peak = 0
        for preview in self._workload.previews:
            denoising = self._memory.forward_bytes(preview) + vae_bytes(self._workload)
            decoding = decoding_bytes(self._workload, preview, tiled=tiled) + self._memory.input_bytes(preview)
            peak = max(peak, denoising, decoding)
        return peak
