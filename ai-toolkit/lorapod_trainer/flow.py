"""Flow matching: noise levels, the noised input and the loss.

A noise level s is in (0, 1], where 1 is pure noise.
"""

import math
import random
from dataclasses import dataclass
from statistics import NormalDist, fmean

import numpy as np
from torch import Tensor

from lorapod.config.schema import TrainConfig

_SMALLEST = 0.001
# ostris/ai-toolkit's empirical `weighted` curve, within 0.05: (1000 s, weight)
_WEIGHTED = (
    (1, 0.45), (50, 0.58), (100, 0.72), (200, 0.72), (300, 0.73), (400, 0.80), (500, 0.93),
    (600, 1.08), (700, 1.26), (800, 1.44), (900, 1.51), (950, 1.37), (975, 1.22), (1000, 0.91),
)  # fmt: skip


@dataclass(frozen=True)
class Shift:
    """Moves levels towards noise by a factor; `terminal` then stretches them to end on that level."""

    factor: float
    terminal: float | None = None

    @classmethod
    def by_tokens(
        cls, tokens: int, low: tuple[int, float], high: tuple[int, float], terminal: float | None = None
    ) -> "Shift":
        """The factor's log is linear in the token count, through two (tokens, log factor) points."""
        slope = (high[1] - low[1]) / (high[0] - low[0])
        return cls(math.exp(low[1] + slope * (tokens - low[0])), terminal)

    def level(self, u: float, smallest: float) -> float:
        """`smallest` is the lowest u of the schedule."""
        shifted, last = (self.factor * x / (1 + (self.factor - 1) * x) for x in (u, smallest))
        if self.terminal is None or last == 1:
            return shifted
        return 1 - (1 - shifted) * (1 - self.terminal) / (1 - last)

    def schedule(self, steps: int) -> list[float]:
        """The levels that a sampler visits, from 1 down, and then 0."""
        return [self.level((steps - step) / steps, 1 / steps) for step in range(steps)] + [0.0]


def draw_level(rng: random.Random, train: TrainConfig, shift: Shift, within: tuple[float, float]) -> float:
    """From the job's distribution, restricted to (low, high]."""
    while True:
        u = rng.random()
        quantile = {"balanced": u, "content": 1 - u**3, "style": u**3}[train.content_or_style]
        level = _level_at(min(max(quantile, 1e-9), 1 - 1e-9), train, shift)
        if within[0] < level <= within[1]:
            return level


def _level_at(quantile: float, train: TrainConfig, shift: Shift) -> float:
    if train.linear_timesteps or train.timestep_type in ("linear", "weighted"):
        return (2 + int(quantile * 999)) / 1000
    if train.timestep_type == "sigmoid":
        return 1 / (1 + math.exp(-NormalDist().inv_cdf(quantile)))
    return shift.level(_SMALLEST + (1 - _SMALLEST) * quantile, _SMALLEST)


def _bell(level: float) -> float:
    return math.exp(-2 * (level - 0.5) ** 2) - math.exp(-0.5)


_BELL_MEAN = fmean(_bell(step / 1000) for step in range(1, 1001))


def loss_weight(level: float, train: TrainConfig) -> float:
    if train.linear_timesteps:
        return _bell(level) / _BELL_MEAN
    if train.timestep_type == "weighted":
        return float(np.interp(level * 1000, [point[0] for point in _WEIGHTED], [point[1] for point in _WEIGHTED]))
    return 1.0


def add_noise(latents: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
    """latents, noise: (batch, channels, frames, height, width). levels: (batch,)."""
    return latents.lerp(noise, levels.view(-1, 1, 1, 1, 1))


def ends_of(noisy: Tensor, velocity: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The latents and the noise for which `noisy` is the input and `velocity` the right prediction."""
    latents = noisy - levels.view(-1, 1, 1, 1, 1) * velocity
    return latents, latents + velocity


def flow_loss(prediction: Tensor, latents: Tensor, noise: Tensor, weights: Tensor, kind: str) -> Tensor:
    """The model predicts the velocity from the picture to the noise."""
    error = prediction.float() - (noise - latents)
    return ((error.square() if kind == "mse" else error.abs()) * weights).mean()
