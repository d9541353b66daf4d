"""What the shared tests need to know about a family. The defaults suit an ordinary text-to-image pipeline."""

import importlib
import inspect
from abc import ABC, abstractmethod
from unittest import mock

import diffusers
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from lorapod.models import MODELS
from tests.support import stock
from tests.support.tiny_flux import save_sharded


class BaseReference(ABC):
    """Latents and noise that are given to these methods are in the trainer's layout, unless a docstring differs."""

    stem: str  # a pattern for the layer names that ComfyUI maps
    counts: (
        dict  # by model key: one transformer's parameters, and its LoRA's layers and parameters at the preset's rank
    )
    idle_layers = ()  # at full size, those that feed nothing
    matches_target = False  # whether `call_options` makes the pipeline scale controls to the target's area
    noisy_argument = "hidden_states"  # of the transformer

    def __init__(self, model):
        self.model = model
        self.controls = model.max_controls if model.needs_controls else 0  # how many a test gives it

    def build(self, folder, blocks):
        """Save a tiny model in `folder`, with `blocks` blocks of each kind."""
        torch.manual_seed(list(MODELS).index(self.model.key))
        components = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler()} | self.components(blocks)
        save_sharded(getattr(diffusers, self.model.pipeline_class)(**components), folder)

    def components(self, blocks):
        """Return the arguments of the pipeline's class, for `build`."""
        raise NotImplementedError

    def shorten_prompts(self, folder):  # noqa: B027
        """Change a copy of the tiny model so that its prompts have fewer tokens, if its files can do that."""

    def load_pipeline(self, folder, dtype=torch.float32):
        return stock.load_pipeline(folder, dtype)

    def shrink_controls(self, monkeypatch, shrunk):  # noqa: B027
        """Make the pipeline scale its control pictures to `shrunk(area)` instead of to `area`."""

    def call_options(self, size, frames=1, controls=(), guidance=1.0):
        """Return the pipeline's arguments. At a `guidance` of 1 there is no pass with the negative prompt."""
        options = {"width": size[0], "height": size[1], "guidance_scale": guidance}
        if controls:
            options["image"] = list(controls) if self.model.max_controls > 1 else controls[0]
        return options

    def generate(self, pipeline, **options):
        """Call the pipeline, and return its pictures, clips or latents."""
        return pipeline(**options)[0]

    def without_masked_text(self, call):
        """Remove the masked text rows from the pipeline's call of its transformer, if the trainer leaves them out."""
        return call

    def use_preview_schedule(self, pipeline):  # noqa: B027
        """Give the pipeline the real repo's scheduler, for four steps, if the tiny model has another."""

    @abstractmethod
    def noised_latents(self, pipeline, frames, noise, level):
        """Encode PIL frames and add the noise, with diffusers' code. Return the pipeline's `latents` argument."""

    @abstractmethod
    def as_pipeline_latents(self, pipeline, latents):
        """Convert latents to the pipeline's `latents` argument."""

    def as_output_latents(self, pipeline, latents):
        """Convert latents to what the pipeline returns for `output_type="latent"`."""
        return self.as_pipeline_latents(pipeline, latents)

    def round_trip(self, vae, pixels):
        """Encode and decode (batch, rgb, frames, height, width) with the bare VAE."""
        return vae.decode(vae.encode(pixels).latent_dist.mode()).sample

    def decoded(self, pipeline, latents, options):
        """Return the pixels that the pipeline makes from these latents: (batch, rgb, frames, height, width) in 0..1."""

        def use_latents(pipeline, step, timestep, values):
            return {"latents": self.as_pipeline_latents(pipeline, latents)}

        pixels = self.generate(
            pipeline, prompt="", num_inference_steps=1, callback_on_step_end=use_latents, output_type="pt", **options
        )
        return pixels.transpose(1, 2) if self.model.kind == "video" else pixels.unsqueeze(2)


def prepare_latents_of(sibling_class, pipeline, frames, noise, level, **options):
    """Return what an image-to-image or video-to-video sibling of the pipeline starts from, for this noise."""
    parameters = inspect.signature(sibling_class).parameters
    sibling = sibling_class(**{name: part for name, part in pipeline.components.items() if name in parameters})
    stock.use_levels(sibling, level)
    width, height = frames[0].size
    if hasattr(sibling, "video_processor"):
        pixels = sibling.video_processor.preprocess_video(frames, height, width)
    else:
        pixels = sibling.image_processor.preprocess(frames[0])
    options = {"batch_size": 1, "dtype": pipeline.vae.dtype} | options
    if "num_channels_latents" in inspect.signature(sibling.prepare_latents).parameters:
        options.setdefault("num_channels_latents", noise.shape[1])

    def given_noise(shape, dtype, **_):
        return noise.reshape(shape).to(dtype)

    with (
        torch.no_grad(),
        mock.patch.object(importlib.import_module(sibling.__module__), "randn_tensor", given_noise),
        mock.patch.object(DiagonalGaussianDistribution, "sample", lambda self, generator=None: self.mode()),
    ):
        return sibling.prepare_latents(
            pixels,
            timestep=sibling.scheduler.timesteps,
            height=height,
            width=width,
            device="cpu",
            generator=None,
            **options,
        )
