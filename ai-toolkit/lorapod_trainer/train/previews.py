"""Previews: the pictures and clips that are generated during training.

A preview that fails is only a warning, unless other processes would be left waiting.

Previews on a distilled model overwrite the frozen weights with that model's, and afterwards with the trained model's
again. Both are read from their files, so the second model takes neither VRAM nor RAM.
"""

import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from lorapod.config.samples import PreviewRequest
from lorapod.config.scoring import drift_indexes
from lorapod.core.files import atomic_write
from lorapod.data.views import Prompt, View
from lorapod.formats import events
from lorapod.models import DISTILLED
from lorapod_trainer.data.batches import load_conditioning
from lorapod_trainer.data.cache import EncoderCache
from lorapod_trainer.families import Family
from lorapod_trainer.inference.generate import encoder_inputs, image_file, load_vae, sample_latents
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.model.denoiser import Denoiser
from lorapod_trainer.model.overwrite import overwrite_frozen
from lorapod_trainer.model.pixels import to_frames
from lorapod_trainer.runtime.devices import memory_error, release_memory
from lorapod_trainer.runtime.reporter import Reporter, one_line
from lorapod_trainer.runtime.weight_files import naming_bad_weights, open_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedPreview:
    """One of the job's previews, and the inputs that must be in the encoder cache to generate it."""

    index: int
    request: PreviewRequest
    prompts: tuple[Prompt, ...]  # the prompt, then the negative one if guidance needs it
    controls: tuple[View, ...]


def plan_previews(job: TrainerJob, family: Family, reporter: Reporter) -> list[PlannedPreview]:
    """Return the job's previews. One whose control images are missing or damaged is left out, with a warning.

    They are checked here, so that a damaged image cannot fail the encoding of the dataset.
    """
    previews = []
    for index, request in enumerate(job.previews):
        try:
            prompts, controls = encoder_inputs(family, request, job.max_pixels)
        except Exception as error:
            reporter.warn(f"Preview {index + 1} is left out: {str(error).rstrip('.')}.")
        else:
            previews.append(PlannedPreview(index, request, prompts, controls))
    return previews


class Previewer:
    """Decides when previews are due, and writes them to the job's folder.

    Only one process `writes`. The others take part only if it needs their shards of the weights.
    """

    def __init__(
        self,
        job: TrainerJob,
        previews: list[PlannedPreview],
        cache: EncoderCache,
        denoiser: Denoiser,
        reporter: Reporter,
        *,
        writes: bool,
    ) -> None:
        self._job = job
        self._previews = previews
        self._cache = cache
        self._denoiser = denoiser
        self._reporter = reporter
        self._writes = writes
        self._loaded: Path | None = job.weights["transformer"]  # whose frozen weights the model has; None for a mixture
        # Drift is measured against the base model. Step 0 may show a starting LoRA, or have no previews in this run.
        self._needs_base = drift_indexes(job.previews) if job.score_model else []
        self.base_pictures: dict[int, bytes] = {}  # as image files, by the preview's index

    @property
    def overwrites_weights(self) -> bool:
        """Whether previews are generated on a distilled model's weights."""
        return DISTILLED in self._job.weights

    def is_due(self, step: int, *, is_last: bool = False) -> bool:
        """Return whether previews are due. They come before training, after it, and at intervals in between."""
        if not self._previews:
            return False
        if step == 0:
            return not self._job.process.train.skip_first_sample
        sample = self._job.process.sample
        is_periodic = sample.sample_every > 0 and step % sample.sample_every == 0 and step >= sample.sample_start_step
        return is_periodic or is_last

    def due_at_start(self, step: int, *, is_last: bool) -> bool:
        """Return whether a run begins with previews. A resumed run repeats a round that was left unfinished."""
        if self._job.process.train.force_first_sample:
            return bool(self._previews)
        return self.is_due(step, is_last=is_last) and self.is_missing(step)

    def is_missing(self, step: int) -> bool:
        """Return whether any preview of this step has no file."""
        written = {index for file_step, index, _ in self._job.outputs.samples() if file_step == step}
        return any(preview.index not in written for preview in self._previews)

    def generate(self, step: int, should_stop: Callable[[], bool], *, is_last: bool = False) -> None:
        """Generate one round of previews with the current adapters, and label it with `step`.

        Afterwards the model has the frozen weights of training again, unless it was stopped or the round `is_last`.
        """
        if not (self._writes or self._denoiser.plan.sharded):
            return
        if not self.overwrites_weights or self._load_distilled(step, should_stop):
            self._generate_all(step, should_stop)
        if not is_last:
            self.restore_weights(should_stop)

    def restore_weights(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Give the model the frozen weights of training, unless it has them. Raise if they cannot be read."""
        self._load(self._job.weights["transformer"], should_stop)

    def _load_distilled(self, step: int, should_stop: Callable[[], bool]) -> bool:
        """Give the model the distilled weights, and return whether it has all of them."""
        path = self._job.weights[DISTILLED]
        try:
            self._load(path, should_stop)
        except Exception as error:
            if self._denoiser.plan.sharded and memory_error(error):  # the other processes would wait for this one
                raise
            self._reporter.warn(f"The previews at step {step} failed ({one_line(error, 400)}).")
        return self._loaded == path

    def _load(self, path: Path, should_stop: Callable[[], bool]) -> None:
        if self._loaded == path:
            return
        family = self._denoiser.family
        (transformer,) = self._denoiser.transformers.values()
        self._loaded = None
        with naming_bad_weights(path, family.transformer_class):
            if overwrite_frozen(family, transformer, open_weights(family.model, path), should_stop):
                self._loaded = path

    def _generate_all(self, step: int, should_stop: Callable[[], bool]) -> None:
        vae = functools.cache(lambda: load_vae(self._denoiser))  # loaded at its first use, for this round only
        with torch.no_grad(), self._denoiser.for_inference():
            for preview in self._previews:
                self._generate_one(preview, step, vae, should_stop, self._write)
                if step and preview.index in self._needs_base:
                    self._needs_base.remove(preview.index)
                    without_lora = replace(preview, request=replace(preview.request, strength=0.0))
                    self._generate_one(without_lora, step, vae, should_stop, self._keep_as_base)
        del vae
        release_memory(self._denoiser.family.device)

    def _generate_one(
        self,
        preview: PlannedPreview,
        step: int,
        vae: Callable[[], Any],
        should_stop: Callable[[], bool],
        take: Callable[[PlannedPreview, int, list[Image.Image]], None],
    ) -> None:
        family = self._denoiser.family
        latents = None
        try:
            conditionings = [
                load_conditioning(family, self._cache, [prompt], [preview.controls]) for prompt in preview.prompts
            ]
            latents = sample_latents(self._denoiser, preview.request, conditionings, should_stop)
            if latents is not None and self._writes:
                take(preview, step, to_frames(family, vae(), latents))
        except Exception as error:
            # Sharded processes all meet any other error at the same place. But if one runs out of memory while it
            # samples, the others still wait for its weights.
            if latents is None and self._denoiser.plan.sharded and memory_error(error):
                raise
            cause = one_line(error, 200)
            self._reporter.warn(f"Preview {preview.index + 1} at step {step} failed ({type(error).__name__}: {cause}).")

    def _keep_as_base(self, preview: PlannedPreview, step: int, frames: list[Image.Image]) -> None:
        """Compress the picture as a preview is compressed, so that the two differ only by the LoRA."""
        self.base_pictures[preview.index] = image_file(frames, self._job.process.sample.format, preview.request.fps)

    def _write(self, preview: PlannedPreview, step: int, frames: list[Image.Image]) -> None:
        """Write a preview, and delete any earlier file for the same step and prompt."""
        outputs = self._job.outputs
        suffix = "webp" if len(frames) > 1 else self._job.process.sample.format
        milliseconds = time.time_ns() // 10**6
        path = outputs.preview(milliseconds, step, preview.index, suffix)
        atomic_write(path, image_file(frames, suffix, preview.request.fps))
        for file_step, index, other_path in outputs.samples():
            if file_step == step and index == preview.index and other_path != path:
                other_path.unlink(missing_ok=True)
        log.info("Preview %s", path)
        self._reporter.emit(events.Sample(path=str(path), step=step, prompt=preview.request.prompt))
