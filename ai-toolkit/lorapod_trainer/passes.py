"""A step's forward and backward passes: eager, compiled or replayed. They change no state, so one that fails can
be run again in a plainer way."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from lorapod import events
from lorapod.jobfile.schema import Train
from lorapod.planning.plan import Plan
from lorapod_trainer import flow
from lorapod_trainer.batches import Batch
from lorapod_trainer.denoiser import Denoiser
from lorapod_trainer.hardware import memory_error
from lorapod_trainer.reporter import Reporter
from lorapod_trainer.transforms import compiling, graphs
from lorapod_trainer.transforms.graphs import Gradients


class Passes:
    def __init__(self, denoiser: Denoiser, train: Train, reporter: Reporter, compile_cache: Path | None = None) -> None:
        self.denoiser, self._train, self._reporter, self._cache = denoiser, train, reporter, compile_cache
        self._graphs: graphs.Graphs | None = None
        self._met: set[object] = set()
        self._setup_seconds = 0.0
        if any(bucket.cuda_graph for bucket in denoiser.plan.buckets):
            self._graphs = graphs.Graphs(self._pass, graphs.CudaRecorder())
        if denoiser.plan.compile:
            compiling.compile_blocks(denoiser.checkpointing, self._stop_compiling)
            if compile_cache:
                compiling.load_cache(compile_cache)

    def run(self, batches: Sequence[Batch]) -> tuple[Tensor, Gradients]:
        """The mean loss, and the summed gradients of the weights that had a part in it."""
        losses: list[Tensor] = []
        total: Gradients = {}
        for batch in batches:
            for part in self._parts(batch):
                loss, gradients = self._as_planned(part)
                losses.append(loss)
                if again := [weight for weight in gradients if weight in total]:
                    torch._foreach_add_([total[each] for each in again], [gradients.pop(each) for each in again])
                total |= gradients
        return torch.stack(losses).sum() / len(batches), total

    def loss(self, batch: Batch) -> Tensor:
        batch = self._on_device(batch)
        prediction = self._predict(batch, batch.strength)
        return flow.flow_loss(prediction, batch.latents, batch.noise, batch.weights, self._train.loss_type)

    def take_setup_seconds(self) -> float:
        """Spent on compiling since the last call."""
        seconds, self._setup_seconds = self._setup_seconds, 0
        return seconds

    def _predict(self, batch: Batch, strength: float) -> Tensor:
        noisy, guidance = flow.add_noise(batch.latents, batch.noise, batch.levels), self._train.cfg_scale
        return self.denoiser.predict(
            batch.expert, noisy, batch.levels, batch.conditioning, guidance=guidance, strength=strength
        )

    def _parts(self, batch: Batch) -> Iterator[Batch]:
        """One pass each, so that only one holds activations at a time."""
        yield self._on_device(replace(batch, preserved=None))
        if batch.preserved:
            twin = self._on_device(batch.preserved)
            with torch.no_grad():
                velocity = self._predict(twin, strength=0).float()
            latents, noise = flow.ends_of(flow.add_noise(twin.latents, twin.noise, twin.levels), velocity, twin.levels)
            yield replace(twin, latents=latents, noise=noise)

    def _on_device(self, batch: Batch) -> Batch:
        return batch.map(lambda tensor: tensor.to(self.denoiser.family.device, non_blocking=True))

    def _as_planned(self, batch: Batch) -> tuple[Tensor, Gradients]:
        bucket = self.denoiser.bucket_plan(batch.latents, batch.conditioning)
        # What decides whether a compiled graph serves. Sizes do not.
        is_plain = bucket.selective_blocks < self.denoiser.plan.blocks
        kind = (is_plain, bucket.selective_blocks > 0, batch.strength, *batch.conditioning.text)
        if self.denoiser.plan.compile and kind not in self._met:
            self._met.add(kind)
            first = self._compile_for(batch)
            if self.denoiser.plan.sharded:  # every process must make as many passes as the others
                return first
            del first
        return self._with_fallback(lambda: self._replayed(batch) if bucket.cuda_graph else self._pass(batch))

    def _replayed(self, batch: Batch) -> tuple[Tensor, Gradients]:
        try:
            if self._graphs:
                return self._graphs(batch)
        except graphs.CaptureError as error:
            self._graphs = None
            buckets = [each.model_copy(update={"cuda_graph": False}) for each in self.denoiser.plan.buckets]
            self._fall_back("A CUDA graph could not be made", error, buckets=buckets)
        return self._pass(batch)

    def _compile_for(self, batch: Batch) -> tuple[Tensor, Gradients]:
        """By a pass whose time is no step's."""
        self._reporter.phase("compiling")
        started = time.monotonic()
        result = self._with_fallback(lambda: self._pass(batch))
        if self._cache and self.denoiser.plan.compile:
            compiling.save_cache(self._cache)
        self._setup_seconds += time.monotonic() - started
        self._reporter.phase("training")
        return result

    def _with_fallback(self, work: Callable[[], tuple[Tensor, Gradients]]) -> tuple[Tensor, Gradients]:
        plan = self.denoiser.plan
        try:
            return work()
        except Exception as error:  # the backward pass is compiled late, and fails with errors of any kind
            if not plan.compile or plan.sharded or memory_error(error):
                raise
            self._stop_compiling(error)
        return work()

    def _stop_compiling(self, error: Exception) -> None:
        if self.denoiser.plan.compile:
            compiling.run_eagerly(self.denoiser.checkpointing)
            self._fall_back("Compiling failed", error, compile=False)

    def _fall_back(self, what: str, error: Exception, **changes: object) -> None:
        cause = " ".join(str(error).split())[:200]
        self._reporter.warn(f"{what} ({type(error).__name__}: {cause}), so training goes on without, and is slower.")
        plan: Plan = self.denoiser.plan
        self.denoiser.plan = plan.model_copy(update={**changes, "reasons": [*plan.reasons, f"{what}."]})
        self._reporter.emit(events.Planned(plan=self.denoiser.plan))

    def _pass(self, batch: Batch) -> tuple[Tensor, Gradients]:
        self.denoiser.seed_dropout(batch.dropout_seed)
        loss, weights = self.loss(batch), self.denoiser.loras[batch.expert].parameters()
        found = zip(weights, torch.autograd.grad(loss, weights, allow_unused=True), strict=True)
        return loss.detach(), {weight: gradient.contiguous() for weight, gradient in found if gradient is not None}
