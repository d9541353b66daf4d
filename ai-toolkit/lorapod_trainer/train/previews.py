"""Previews. One that fails is a warning, and training goes on, unless other processes would be left waiting."""

import functools
import io
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from lorapod.config.samples import PreviewRequest, control_problem
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.data.images import look_at
from lorapod.data.items import Picture
from lorapod.formats import events
from lorapod_trainer.data.batches import load_conditioning
from lorapod_trainer.data.cache import EncoderCache
from lorapod_trainer.families import Family
from lorapod_trainer.inference.sample import denoise
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.model.denoiser import Denoiser
from lorapod_trainer.runtime.devices import memory_error, release_memory
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.views import Prompt, View

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreviewShot:
    """A preview, and what must be in the encoder cache to draw it."""

    index: int
    preview: PreviewRequest
    prompts: tuple[Prompt, ...]  # the prompt, then the negative one if guidance needs it
    controls: tuple[View, ...]


def plan_shots(job: TrainerJob, family: Family, reporter: Reporter) -> list[PreviewShot]:
    shots = []
    for index, preview in enumerate(job.previews):
        try:
            if problem := control_problem(job.model, preview):
                raise JobError("invalid_request", problem)
            # Decoded now, so that a damaged picture cannot fail the dataset's encoding.
            pictures = [Picture(path, look_at(path, job.most_pixels).size) for path in preview.controls]
            controls = family.control_views(pictures, (preview.width, preview.height), (False, False))
        except Exception as error:
            reporter.warn(f"Preview {index + 1} is left out: {str(error).rstrip('.')}.")
            continue
        guided = family.classifier_free_guidance and preview.guidance > 1
        texts = (preview.prompt, preview.negative) if guided else (preview.prompt,)
        shots.append(
            PreviewShot(index, preview, tuple(Prompt(text, controls.for_text) for text in texts), controls.for_vae)
        )
    return shots


class Previewer:
    def __init__(
        self,
        job: TrainerJob,
        shots: list[PreviewShot],
        cache: EncoderCache,
        denoiser: Denoiser,
        reporter: Reporter,
        *,
        writes: bool,
    ) -> None:
        """A process that `writes` nothing takes part only if the first needs its slices of the weights."""
        self._writes = writes
        self._job, self._shots, self._cache, self._denoiser, self._reporter = job, shots, cache, denoiser, reporter

    def due(self, step: int, *, is_last: bool = False) -> bool:
        """Before training, after it, and periodically between."""
        sample, train = self._job.process.sample, self._job.process.train
        if not self._shots:
            return False
        if step == 0:
            return not train.skip_first_sample
        periodic = sample.sample_every > 0 and step % sample.sample_every == 0 and step >= sample.sample_start_step
        return periodic or is_last

    def due_at_start(self, step: int, *, is_last: bool) -> bool:
        """A resumed run draws the round that its last run did not finish."""
        if self._job.process.train.force_first_sample:
            return bool(self._shots)
        return self.due(step, is_last=is_last) and self.lacks(step)

    def lacks(self, step: int) -> bool:
        drawn = {index for at, index, _ in self._job.outputs.samples() if at == step}
        return not all(shot.index in drawn for shot in self._shots)

    def draw(self, step: int, stopping: Callable[[], bool]) -> None:
        if not (self._writes or self._denoiser.plan.sharded):
            return
        vae = functools.cache(self._load_vae)  # held for this round only
        with torch.no_grad(), self._denoiser.as_released():
            for shot in self._shots:
                latents = None
                try:
                    if (latents := self._denoised(shot, stopping)) is not None and self._writes:
                        self._write(shot, step, vae(), latents)
                except Exception as error:
                    # Any other error meets all at the same place. After this one, the rest still wait for weights.
                    if latents is None and self._denoiser.plan.sharded and memory_error(error):
                        raise
                    cause = " ".join(str(error).split())[:200]
                    self._reporter.warn(
                        f"Preview {shot.index + 1} at step {step} failed ({type(error).__name__}: {cause})."
                    )
        del vae
        release_memory(self._denoiser.family.device)

    def _load_vae(self) -> Any:
        vae = self._denoiser.family.load_vae()
        if self._denoiser.plan.tiled_previews:
            self._denoiser.family.tile(vae)
        return vae

    def _denoised(self, shot: PreviewShot, stopping: Callable[[], bool]) -> torch.Tensor | None:
        family = self._denoiser.family
        positive, *negative = (
            load_conditioning(family, self._cache, [prompt], [shot.controls]).map(lambda t: t.to(family.device))
            for prompt in shot.prompts
        )
        for latents in denoise(self._denoiser, shot.preview, positive, next(iter(negative), None)):  # noqa: B007
            if stopping():
                return None
        return latents

    def _write(self, shot: PreviewShot, step: int, vae: Any, latents: torch.Tensor) -> None:
        pixels = self._denoiser.family.decode_latents(vae, latents)[0].float()  # (rgb, frames, height, width)
        if not pixels.isfinite().all():
            raise ArithmeticError("the picture is not finite")
        array = ((pixels.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 3, 0).cpu().numpy()
        suffix = "webp" if len(array) > 1 else self._job.process.sample.format
        path = self._job.outputs.sample(time.time_ns() // 10**6, step, shot.index, suffix)
        atomic_write(path, _file([Image.fromarray(frame) for frame in array], suffix, shot.preview.fps))
        for at, index, earlier in self._job.outputs.samples():
            if (at, index) == (step, shot.index) and earlier != path:
                earlier.unlink(missing_ok=True)
        log.info("Preview %s", path)
        self._reporter.emit(events.Sample(path=str(path), step=step, prompt=shot.preview.prompt))


def _file(frames: list[Image.Image], suffix: str, fps: float) -> bytes:
    animation = {"save_all": True, "append_images": frames[1:], "duration": round(1000 / fps)} if frames[1:] else {}
    file = io.BytesIO()
    frames[0].save(file, "jpeg" if suffix == "jpg" else suffix, quality=90, **animation)
    return file.getvalue()
