"""Scoring what the stock pipeline draws with the demo's model, against the drawings that it should resemble."""

import functools
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from diffusers import FluxPipeline
from PIL import Image

from lorapod.config.trigger import fill_trigger
from lorapod.demo import MODEL
from lorapod.demo.drawings import BACKGROUNDS, RADII, REGULARISATION_SCENES, SHAPES, SIDE, TOADSTOOL, Scene, scenes

TRIGGER = "ohwx"
PASS_MARK = 0.7
_WORST_STAIN = 64  # as a distance in RGB
CONCEPT = scenes([TOADSTOOL], 16)
KNOWN = [
    scene for scene in scenes(SHAPES, 80) if scene.caption not in {each.caption for each in REGULARISATION_SCENES}
]  # 40
UNSEEN = scenes([TOADSTOOL], 200, seed=2)


def score(picture: Image.Image, subject: str, ground: str) -> float:
    """From 0 to 1: how much of the picture's difference from the bare ground the subject explains, at its best size
    and place, marked down by how far the ground's own colour is off. It is 0 if another subject explains more."""
    seen = np.asarray(picture.convert("RGB"), float) - BACKGROUNDS[ground]
    spectrum, explained = np.fft.rfft2(seen, axes=(0, 1)), {}
    for name, (spectra, energies) in _templates(ground).items():
        overlaps = np.fft.irfft2((spectra.conj() * spectrum).sum(-1)).max(axis=(1, 2))  # over every shift
        explained[name] = float((2 * overlaps - energies).max() / max((seen**2).sum(), 1))
    stain = float(np.median(np.linalg.norm(seen, axis=-1)))  # most pixels are ground
    return (
        max(0, explained[subject]) * max(0, 1 - stain / _WORST_STAIN)
        if explained[subject] == max(explained.values())
        else 0
    )


@functools.cache
def _templates(ground: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    found = {}
    for subject in (*SHAPES, TOADSTOOL):
        drawings = [Scene(subject, ground, radius).draw() for radius in range(RADII[0] - 1, RADII[1] + 2)]
        drawn = np.array(drawings, float) - BACKGROUNDS[ground]
        found[subject] = np.fft.rfft2(drawn, axes=(1, 2)), (drawn**2).sum(axis=(1, 2, 3))
    return found


class Judge:
    def __init__(self, lora: Path | None = None) -> None:
        self.pipeline = FluxPipeline.from_pretrained(MODEL, dtype=torch.float32)
        self.pipeline.set_progress_bar_config(disable=True)
        if lora:
            self.pipeline.load_lora_weights(lora.parent, weight_name=lora.name)

    def draw(self, wanted: Sequence[Scene], text_tokens: int | None = None) -> list[Image.Image]:
        return self.pipeline(
            [fill_trigger(scene.caption, TRIGGER) for scene in wanted],
            width=SIDE,
            height=SIDE,
            num_inference_steps=20,
            max_sequence_length=text_tokens or self.pipeline.tokenizer_2.model_max_length,
            generator=torch.Generator().manual_seed(0),
        ).images

    @torch.no_grad()
    def loss(self, shown: Sequence[Scene]) -> float:
        """The flow-matching loss on these pictures, by the pipeline's own parts and none of the trainer's."""
        pipe, generator, count = self.pipeline, torch.Generator().manual_seed(0), len(shown)
        pixels = pipe.image_processor.preprocess([scene.draw() for scene in shown])
        latents = (pipe.vae.encode(pixels).latent_dist.mode() - pipe.vae.config.shift_factor).contiguous()
        clean = pipe._pack_latents(latents * pipe.vae.config.scaling_factor, *latents.shape)
        prompts = [fill_trigger(scene.caption, TRIGGER) for scene in shown]
        text, pooled, text_ids = pipe.encode_prompt(prompts, max_sequence_length=pipe.tokenizer_2.model_max_length)
        noise, levels = torch.randn(clean.shape, generator=generator), torch.randn(count, generator=generator).sigmoid()
        velocity = pipe.transformer(
            hidden_states=clean.lerp(noise, levels[:, None, None]),
            timestep=levels,
            guidance=torch.ones(count),
            pooled_projections=pooled,
            encoder_hidden_states=text,
            txt_ids=text_ids,
            img_ids=pipe._prepare_latent_image_ids(1, SIDE // 16, SIDE // 16, "cpu", torch.float32),
        ).sample
        return (velocity - (noise - clean)).square().mean().item()

    def score(self, wanted: Sequence[Scene], text_tokens: int | None = None) -> float:
        pairs = zip(self.draw(wanted, text_tokens), wanted, strict=True)
        return statistics.fmean(score(picture, scene.subject, scene.ground) for picture, scene in pairs)
