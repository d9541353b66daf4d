"""One training step. Nothing here reads a value back from the device."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from lorapod.jobfile.schema import Train
from lorapod_trainer import flow
from lorapod_trainer.batches import Batch
from lorapod_trainer.denoiser import Denoiser
from lorapod_trainer.ema import Ema
from lorapod_trainer.optimizers import make_optimizer, make_schedule


class Stepper:
    def __init__(self, denoiser: Denoiser, train: Train) -> None:
        self.denoiser = denoiser
        self.steps_done = 0
        self._train = train
        self._parameters = denoiser.parameters()
        self.optimizer = make_optimizer(self._parameters, train)
        self._schedule = make_schedule(self.optimizer, train)
        self._scheduled = 0
        self._ema = Ema(self._parameters, train.ema_config.ema_decay) if train.ema_config.use_ema else None

    def step(self, batches: Sequence[Batch]) -> Tensor:
        """The micro-batches' mean loss, on the device. Their gradients are summed, as the format defines."""
        losses = []
        for batch in batches:
            loss = self.loss(batch)
            loss.backward()
            losses.append(loss.detach())
        self.steps_done += 1
        if self.steps_done % self._train.gradient_accumulation_steps == 0 or self.steps_done == self._train.steps:
            self._update()
        return torch.stack(losses).mean()

    def loss(self, batch: Batch) -> Tensor:
        batch = batch.map(lambda tensor: tensor.to(self.denoiser.family.device, non_blocking=True))
        prediction = self.denoiser.predict(
            batch.expert,
            flow.add_noise(batch.latents, batch.noise, batch.levels),
            batch.levels,
            batch.conditioning,
            guidance=self._train.cfg_scale,
            strength=batch.strength,
        )
        return flow.flow_loss(prediction, batch.latents, batch.noise, batch.weights, self._train.loss_type)

    def released_weights(self) -> contextlib.AbstractContextManager[None]:
        """Inside the block, the LoRA holds the weights to save and to preview."""
        return self._ema.applied() if self._ema else contextlib.nullcontext()

    def _update(self) -> None:
        moved = [parameter for parameter in self._parameters if parameter.grad is not None]
        if self._train.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(moved, self._train.max_grad_norm)
        self.optimizer.step()
        # None rather than zero, or momentum and decay would move an idle expert.
        self.optimizer.zero_grad(set_to_none=True)
        if self._ema:
            self._ema.update(moved)
        while self._scheduled < self.steps_done:  # the schedule counts steps, not updates
            self._schedule.step()
            self._scheduled += 1
