"""A base model that stays loaded, and generates one task after another.

Only the base's weights outlive a task. Its prompts, pictures and LoRAs are in local variables of `Engine.run`.
Each prompt and control is encoded alone, so that a picture's bits do not depend on the others.
"""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch.nn.attention import sdpa_kernel

from lorapod.config.schema import ModelOptions
from lorapod.core.errors import JobError
from lorapod.data.media import images
from lorapod.data.views import Prompt, View
from lorapod.formats.generation import Base, GenerationTask, PictureTask
from lorapod.formats.generation_events import Generated, Timed, TimedPart
from lorapod.models import MODELS
from lorapod.process import liveness
from lorapod_trainer.batch import Conditioning
from lorapod_trainer.families import family_of
from lorapod_trainer.families.base import TextEncoder
from lorapod_trainer.inference.files import write_picture
from lorapod_trainer.inference.generate import encoder_inputs, sample_latents
from lorapod_trainer.inference.sample import solver_for
from lorapod_trainer.inference.task_loras import TaskLoras
from lorapod_trainer.layers.attention import WITHOUT_CUDNN
from lorapod_trainer.model.diffusion_model import DiffusionModel
from lorapod_trainer.model.load import load_transformers
from lorapod_trainer.model.pixels import read_pixels, to_frames, to_latents
from lorapod_trainer.runtime import devices
from lorapod_trainer.runtime.reporter import Reporter, one_line

log = logging.getLogger(__name__)
_Inputs = tuple[tuple[Prompt, ...], tuple[View, ...]]


@dataclass(frozen=True)
class _Encoded:
    """A task's encoded prompts and controls, on the host."""

    texts: dict[Prompt, dict[str, torch.Tensor]]
    controls: dict[View, torch.Tensor]


class Engine:
    def __init__(self, base: Base, reporter: Reporter) -> None:
        """Open the device. The weights are loaded by the first task that passes its checks."""
        self._placement = base.plan.placement
        self._reporter = reporter
        model = MODELS[base.model]
        dtype = devices.DTYPES[self._placement.dtype]
        device = devices.open_device(self._placement.device, dtype)
        is_streamed = self._placement.text_encoder == "host"
        self._family = family_of(model)(model, base.used_weights, ModelOptions(), device, dtype, is_streamed)
        self._vae: Any = None
        self._text_encoder: TextEncoder | None = None
        self._model: DiffusionModel | None = None

    @torch.no_grad()
    def run(self, task: GenerationTask) -> None:
        """Generate and write the pictures of a task that has this engine's base."""
        loras = TaskLoras(self._family, task.pictures, self._reporter)
        if self._model is None or len(loras.stacks) > 1:  # otherwise they are read at once, which checks them too
            with self._timed("swapping"):
                loras.check_headers()
        with self._timed("encoding"):
            inputs = self._inputs_of(task)
        encoded = self._encode(inputs)
        model = self._loaded_model()
        self._reporter.phase("generating")
        for stack, indexes in loras.stacks.items():
            with contextlib.ExitStack() as applied:
                with self._timed("swapping"):
                    loras.apply(model, stack, until=applied)
                for index in indexes:
                    prompts, views = inputs[index]
                    controls = [encoded.controls[view] for view in views]
                    texts = [self._family.stack_text([encoded.texts[prompt]]) for prompt in prompts]
                    self._generate(model, task, index, [Conditioning(text, controls) for text in texts])

    def _inputs_of(self, task: GenerationTask) -> list[_Inputs]:
        """Return the encoders' inputs for each picture. Raise if a control image cannot be used."""
        family = replace(self._family, options=ModelOptions(match_target_res=task.match_target_res))
        by_request: dict[object, _Inputs] = {}  # checking a control image decodes it
        inputs = []
        for picture in task.pictures:
            request = replace(picture.request, seed=0, strength=1)
            if request not in by_request:
                with _naming_bad_controls(picture):
                    by_request[request] = encoder_inputs(family, request, task.max_pixels)
            inputs.append(by_request[request])
        return inputs

    def _encode(self, inputs: Sequence[_Inputs]) -> _Encoded:
        family = self._family
        takes_turns = self._placement.text_encoder == "disk"
        self._reporter.phase("encoding")
        if takes_turns:
            self._model = None
            devices.release_memory(family.device)
        if self._vae is None:
            with self._timed("loading"):
                self._vae = family.load_vae()

        encoded = _Encoded({}, {})
        with self._timed("encoding"):
            self._vae.disable_tiling()
            for view in dict.fromkeys(view for _, views in inputs for view in views):
                encoded.controls[view] = to_latents(family, self._vae, [read_pixels(view)]).cpu()
                liveness.report_work()

        if self._text_encoder is None:
            with self._timed("loading"):
                self._text_encoder = family.load_text_encoder(self._placement.qtype_te)
                devices.release_memory(family.device)  # of the parts that the family drops
        with self._timed("encoding"), sdpa_kernel(WITHOUT_CUDNN):
            for prompt in dict.fromkeys(prompt for prompts, _ in inputs for prompt in prompts):
                encoded.texts[prompt] = {name: rows.cpu() for name, rows in self._text_encoder([prompt])[0].items()}
                liveness.report_work()
        if takes_turns:
            self._text_encoder = None
            devices.release_memory(family.device)
        return encoded

    def _loaded_model(self) -> DiffusionModel:
        if self._model is None:
            self._reporter.phase("loading")
            with self._timed("loading"):
                plan = self._placement.as_plan()
                transformers = load_transformers(self._family, self._family.model.experts, plan)
                self._model = DiffusionModel(self._family, transformers, plan)
                for transformer in transformers.values():
                    transformer.eval()
        return self._model

    def _generate(
        self, model: DiffusionModel, task: GenerationTask, index: int, conditionings: Sequence[Conditioning]
    ) -> None:
        picture = task.pictures[index]
        started = time.monotonic()
        with self._timed("sampling"):
            latents = sample_latents(model, picture.request, conditionings, should_stop=lambda: False)
            assert latents is not None
            frames = self._decode(latents, picture, is_tiled=picture.shape in task.base.plan.tiled_shapes)
        seconds = time.monotonic() - started
        with self._timed("saving"):
            write_picture(picture, task.base, solver_for(self._family, picture.request).name, frames)
        log.info("Generated %s in %.1f s", picture.path.name, seconds)
        self._reporter.emit(Generated(index=index, seconds=seconds))

    def _decode(self, latents: torch.Tensor, picture: PictureTask, *, is_tiled: bool) -> list[Image.Image]:
        if is_tiled:
            self._family.tile(self._vae)
        else:
            self._vae.disable_tiling()
        try:
            return to_frames(self._family, self._vae, latents)
        except ArithmeticError:
            raise JobError(
                "invalid_request",
                f"{picture.path.name} came out as NaN or infinite values. Lower the LoRA's strength or the guidance, "
                "or use bf16 instead of fp16.",
            ) from None

    @contextlib.contextmanager
    def _timed(self, part: TimedPart) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._reporter.emit(Timed(part=part, seconds=time.monotonic() - started))


@contextlib.contextmanager
def _naming_bad_controls(picture: PictureTask) -> Iterator[None]:
    names = " or ".join(path.name for path in picture.request.controls)
    try:
        yield
    except JobError as error:
        raise JobError("invalid_request", f"{picture.path.name} cannot be generated: {error}.") from None
    except images.TooLargeError as error:
        raise JobError("invalid_request", f"The ctrl_img {names} {error}.") from None
    except Exception as error:  # decoders raise whatever they like on damaged data
        if devices.memory_error(error):
            raise
        message = f"The ctrl_img {names} cannot be decoded ({one_line(error, 200)}). Give another file."
        raise JobError("invalid_request", message) from None
