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

_LOWEST_LEVEL = 0.001
# ostris/ai-toolkit's empirical `weighted` curve, within 0.05: (1000 s, weight)
_WEIGHTED_CURVE = (
    (1, 0.45), (50, 0.58), (100, 0.72), (200, 0.72), (300, 0.73), (400, 0.80), (500, 0.93),
    (600, 1.08), (700, 1.26), (800, 1.44), (900, 1.51), (950, 1.37), (975, 1.22), (1000, 0.91),
)  # fmt: skip


@dataclass(frozen=True)
class Shift:
    """A timestep shift, which moves levels towards noise by `factor`.

    With `terminal`, the levels are then stretched so that the schedule ends on that level.
    """

    factor: float
    terminal: float | None = None

    @classmethod
    def by_tokens(
        cls, tokens: int, low: tuple[int, float], high: tuple[int, float], terminal: float | None = None
    ) -> "Shift":
        """Return a shift whose log factor is linear in the token count, through two (tokens, log factor) points."""
        low_tokens, low_log = low
        high_tokens, high_log = high
        slope = (high_log - low_log) / (high_tokens - low_tokens)
        return cls(math.exp(low_log + slope * (tokens - low_tokens)), terminal)

    def level(self, u: float, smallest: float) -> float:
        """Shift the level `u`. `smallest` is the schedule's lowest level before the shift."""
        shifted = self._shifted(u)
        last = self._shifted(smallest)
        if self.terminal is None or last == 1:
            return shifted
        return 1 - (1 - shifted) * (1 - self.terminal) / (1 - last)

    def schedule(self, steps: int) -> list[float]:
        """Return the levels that a sampler visits: from 1 downwards, and then 0."""
        return [self.level((steps - step) / steps, 1 / steps) for step in range(steps)] + [0.0]

    def _shifted(self, u: float) -> float:
        return self.factor * u / (1 + (self.factor - 1) * u)


def draw_level(rng: random.Random, train: TrainConfig, shift: Shift, within: tuple[float, float]) -> float:
    """Draw a noise level from the job's distribution, restricted to the range (low, high]."""
    low, high = within
    while True:
        u = rng.random()
        quantile = {"balanced": u, "content": 1 - u**3, "style": u**3}[train.content_or_style]
        level = _level_at(min(max(quantile, 1e-9), 1 - 1e-9), train, shift)
        if low < level <= high:
            return level


def _level_at(quantile: float, train: TrainConfig, shift: Shift) -> float:
    if train.linear_timesteps or train.timestep_type in ("linear", "weighted"):
        return (2 + int(quantile * 999)) / 1000
    if train.timestep_type == "sigmoid":
        return 1 / (1 + math.exp(-NormalDist().inv_cdf(quantile)))
    return shift.level(_LOWEST_LEVEL + (1 - _LOWEST_LEVEL) * quantile, _LOWEST_LEVEL)


def _bell(level: float) -> float:
    return math.exp(-2 * (level - 0.5) ** 2) - math.exp(-0.5)


_BELL_MEAN = fmean(_bell(step / 1000) for step in range(1, 1001))


def loss_weight(level: float, train: TrainConfig) -> float:
    """Return the factor on the loss at this noise level."""
    if train.timestep_type == "weighted":
        timesteps, weights = zip(*_WEIGHTED_CURVE, strict=True)
        return float(np.interp(level * 1000, timesteps, weights))
    if train.linear_timesteps:
        return _bell(level) / _BELL_MEAN
    return 1.0


def add_noise(latents: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
    """Mix latents with noise. Both are (batch, channels, frames, height, width), and `levels` is (batch,)."""
    return latents.lerp(noise, levels.view(-1, 1, 1, 1, 1))


def latents_and_noise(noisy: Tensor, velocity: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the latents and the noise for which `noisy` is the input and `velocity` the right prediction."""
    latents = noisy - levels.view(-1, 1, 1, 1, 1) * velocity
    return latents, latents + velocity


def flow_loss(prediction: Tensor, latents: Tensor, noise: Tensor, weights: Tensor, kind: str) -> Tensor:
    """Return the weighted mean error. The right prediction is the velocity from the latents to the noise."""
    error = prediction.float() - (noise - latents)
    return ((error.square() if kind == "mse" else error.abs()) * weights).mean()
