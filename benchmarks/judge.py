"""Scoring the pictures that the stock pipeline generates with the demo's model, against the true drawings."""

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
from lorapod.demo.drawings import (
    BACKGROUNDS,
    CONCEPTS,
    RADII,
    REGULARISATION_SCENES,
    SHAPES,
    SIDE,
    TOADSTOOL,
    Scene,
    scenes,
)

TRIGGER = "ohwx"
PASS_MARK = 0.7
_MAX_BACKGROUND_ERROR = 64  # a distance in RGB, at which the score is 0
_REGULARISATION_CAPTIONS = {scene.caption for scene in REGULARISATION_SCENES}
CONCEPT = scenes([TOADSTOOL], 16)  # what the demo teaches
KNOWN = [scene for scene in scenes(SHAPES, 80) if scene.caption not in _REGULARISATION_CAPTIONS]  # 40 scenes


def score(picture: Image.Image, subject: str, ground: str) -> float:
    """Score from 0 to 1 how well a picture shows this subject on this background.

    The score is the share of the picture's difference from the background that a drawing of the subject explains, at
    its best size and position. A wrong background colour lowers it. It is 0 if another subject explains more.
    """
    difference = np.asarray(picture.convert("RGB"), float) - BACKGROUNDS[ground]
    spectrum = np.fft.rfft2(difference, axes=(0, 1))
    explained = {}
    for name, (spectra, energies) in _templates(ground).items():
        overlaps = np.fft.irfft2((spectra.conj() * spectrum).sum(-1)).max(axis=(1, 2))  # over every shift
        explained[name] = float((2 * overlaps - energies).max() / max((difference**2).sum(), 1))
    if explained[subject] < max(explained.values()):
        return 0
    background_error = float(np.median(np.linalg.norm(difference, axis=-1)))  # most pixels are background
    return max(0, explained[subject]) * max(0, 1 - background_error / _MAX_BACKGROUND_ERROR)


@functools.cache
def _templates(ground: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the spectra and the energies of each subject's drawings, at every size."""
    found = {}
    for subject in (*SHAPES, *CONCEPTS):
        drawings = [Scene(subject, ground, radius).draw() for radius in range(RADII[0] - 1, RADII[1] + 2)]
        drawn = np.array(drawings, float) - BACKGROUNDS[ground]
        found[subject] = np.fft.rfft2(drawn, axes=(1, 2)), (drawn**2).sum(axis=(1, 2, 3))
    return found


class Judge:
    """The stock FLUX pipeline with the demo's model, and optionally a LoRA to evaluate."""

    def __init__(self, lora: Path | None = None) -> None:
        self.pipeline = FluxPipeline.from_pretrained(MODEL, dtype=torch.float32)
        self.pipeline.set_progress_bar_config(disable=True)
        if lora:
            self.pipeline.load_lora_weights(lora.parent, weight_name=lora.name)

    def generate(self, wanted: Sequence[Scene], text_tokens: int | None = None) -> list[Image.Image]:
        return self.pipeline(
            [fill_trigger(scene.caption, TRIGGER) for scene in wanted],
            width=SIDE,
            height=SIDE,
            num_inference_steps=20,
            max_sequence_length=text_tokens or self.pipeline.tokenizer_2.model_max_length,
            generator=torch.Generator().manual_seed(0),
        ).images

    def score(self, wanted: Sequence[Scene], text_tokens: int | None = None) -> float:
        """Generate a picture for each scene's caption, and return their mean score."""
        pairs = zip(self.generate(wanted, text_tokens), wanted, strict=True)
        return statistics.fmean(score(picture, scene.subject, scene.ground) for picture, scene in pairs)
