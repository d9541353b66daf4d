"""One training step. Nothing here reads a value back from the device."""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorapod.config.schema import TrainConfig
from lorapod_trainer.batch import Batch
from lorapod_trainer.runtime.distributed import ProcessGroup
from lorapod_trainer.train.ema import Ema
from lorapod_trainer.train.forward_backward import ForwardBackward
from lorapod_trainer.train.optimizers import make_optimizer, make_schedule
from lorapod_trainer.train.update import clip_and_update

_OWN_OPTIONS = ("lr", "initial_lr", "fused", "foreach")  # of this run's schedule and device


class Stepper:
    def __init__(self, passes: ForwardBackward, train: TrainConfig, group: ProcessGroup) -> None:
        self.passes, self.denoiser, self._group = passes, passes.denoiser, group
        self.steps_done = 0
        self._not_skipped = torch.zeros((), device=self.denoiser.family.device)
        self.skipped = self._not_skipped  # on the device: 1 if the last step's gradients were not finite
        self._train = train
        self._parameters = self.denoiser.parameters()
        self.optimizer = make_optimizer(self._parameters, train)
        self._schedule = make_schedule(self.optimizer, train)
        self._scheduled = 0
        self._ema = Ema(self._parameters, train.ema_config.ema_decay) if train.ema_config.use_ema else None

    def step(self, batches: Sequence[Batch]) -> Tensor:
        """The micro-batches' mean loss, on the device. Their gradients are summed, as the format defines.

        After NoRoomError nothing has changed, and the step can be taken again.
        """
        passes = functools.partial(self.passes.run, batches)
        # Sharded passes talk to each other, so one that fails cannot be waited out.
        loss, gradients = passes() if self.denoiser.plan.sharded else self._group.together("training", passes)
        self._group.average([loss, *gradients.values()])
        for weight, gradient in gradients.items():
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
        self.steps_done += 1
        self.skipped = self._not_skipped
        if self.steps_done % self._train.gradient_accumulation_steps == 0 or self.steps_done == self._train.steps:
            self._update()
        return loss

    def loss(self, batch: Batch) -> Tensor:
        return self.passes.loss(self.passes.prepare(batch))

    def released_weights(self) -> contextlib.AbstractContextManager[None]:
        """Inside the block, the LoRA holds the weights to save and to preview."""
        return self._ema.applied() if self._ema else contextlib.nullcontext()

    def state(self) -> dict[str, Any]:
        """The live tensors, under the names of their layers."""
        named, optimizer = self.denoiser.named_parameters(), self.optimizer.state_dict()
        names = list(named)
        return {
            "step": self.steps_done,
            "weights": named,
            "gradients": {name: weight.grad for name, weight in named.items() if weight.grad is not None},
            "ema": {name: self._ema.averages[weight] for name, weight in named.items()} if self._ema else {},
            "optimizer": {names[index]: values for index, values in optimizer["state"].items()},
            "optimizer_group": {key: value for key, value in optimizer["param_groups"][0].items() if key != "params"},
            "schedule": self._scheduled,
        }

    @torch.no_grad()
    def load_state(self, state: dict[str, Any]) -> None:
        """Into a stepper that has taken no step."""
        named = self.denoiser.named_parameters()
        for name, weight in named.items():
            weight.copy_(state["weights"][name])
            weight.grad = state["gradients"][name].to(weight.device) if name in state["gradients"] else None
            if self._ema:
                self._ema.averages[weight].copy_(state["ema"][name])
        # The schedule is walked again, so that a job that was given more steps follows its new curve.
        with warnings.catch_warnings(action="ignore"):  # that no update came first
            self._advance_schedule(state["schedule"])
        group = self.optimizer.state_dict()["param_groups"][0]
        group |= {key: value for key, value in state["optimizer_group"].items() if key not in _OWN_OPTIONS}
        moments = {index: state["optimizer"][name] for index, name in enumerate(named) if name in state["optimizer"]}
        self.optimizer.load_state_dict({"state": moments, "param_groups": [group]})
        self.steps_done = state["step"]

    def _update(self) -> None:
        moved = [parameter for parameter in self._parameters if parameter.grad is not None]
        self.skipped = clip_and_update(self.optimizer, moved, self._train.max_grad_norm)
        # None rather than zero, or momentum and decay would move an idle expert.
        self.optimizer.zero_grad(set_to_none=True)
        if self._ema:
            self._ema.update(moved, self.skipped)
        self._advance_schedule(self.steps_done)

    def _advance_schedule(self, step: int) -> None:
        while self._scheduled < step:  # the schedule counts steps, not updates
            self._schedule.step()
            self._scheduled += 1
