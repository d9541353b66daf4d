"""The ways to step from noise to a picture. A solver serves one picture, as it may remember its earlier steps."""

from typing import Protocol

from diffusers import UniPCMultistepScheduler
from torch import Tensor

from lorapod_trainer.flow import Shift


class Solver(Protocol):
    name: str  # as a picture's metadata has it
    levels: list[float]  # the noise level at which each step predicts

    def step(self, index: int, latents: Tensor, velocity: Tensor) -> Tensor:
        """Return the latents after a step. The steps must come in order."""


class Euler:
    name = "Euler"

    def __init__(self, shift: Shift, steps: int) -> None:
        self._schedule = shift.schedule(steps)
        self.levels = self._schedule[:-1]

    def step(self, index: int, latents: Tensor, velocity: Tensor) -> Tensor:
        return latents + (self._schedule[index + 1] - self._schedule[index]) * velocity


class UniPc:
    """diffusers' second-order solver. It runs on the host, so that its history and cuSOLVER take no VRAM."""

    name = "UniPC"

    def __init__(self, shift: float, steps: int) -> None:
        self._scheduler = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
        )
        self._scheduler.set_timesteps(steps)
        self._scheduler.set_begin_index(0)
        self._timesteps = self._scheduler.timesteps.tolist()
        self.levels = [timestep / 1000 for timestep in self._timesteps]

    def step(self, index: int, latents: Tensor, velocity: Tensor) -> Tensor:
        stepped = self._scheduler.step(velocity.cpu(), self._timesteps[index], latents.cpu())
        return stepped.prev_sample.to(latents.device)
