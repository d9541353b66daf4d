"""A bare diffusers and peft loop, and timing our step beside it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.training_utils import cast_training_params
from peft import LoraConfig

from lorapod_trainer.batch import Batch
from lorapod_trainer.model.adapters.lora import Lora
from lorapod_trainer.model.load import empty_transformer
from lorapod_trainer.train.step import Stepper

Step = Callable[[], object]


class BareLoop:
    """As diffusers' own training scripts do it: fp32 LoRA weights under autocast, and one batch on the device.

    It trains the same layers as `stepper`, whose frozen weights it shares, so that one GPU holds both.
    """

    def __init__(self, stepper: Stepper, batch: Batch, rank: int) -> None:
        self._family = stepper.denoiser.family
        ours = stepper.denoiser.transformers[batch.expert]
        lora = stepper.denoiser.adapters[batch.expert]
        assert isinstance(lora, Lora)
        self.model = empty_transformer(self._family, ours.config)
        frozen = {
            key.replace(".base_layer", ""): value for key, value in ours.state_dict().items() if "lora_" not in key
        }
        self.model.load_state_dict(frozen, assign=True)
        self.model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(lora.layers)))
        cast_training_params(self.model.train())
        self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        assert sum(map(torch.numel, self._parameters)) == sum(map(torch.numel, lora.parameters()))
        self._optimizer = torch.optim.AdamW(self._parameters, lr=1e-4, eps=1e-6, fused=True)
        self._inputs: dict[str, Any] = {}
        hook = ours.register_forward_pre_hook(lambda _, args, kwargs: self._inputs.update(kwargs), with_kwargs=True)
        with hook, torch.no_grad():
            stepper.loss(batch)

    def __call__(self) -> None:
        device, dtype, latents = self._family.device, self._family.dtype, self._inputs["hidden_states"].float()
        noise, level = torch.randn_like(latents), torch.randn(1, device=device).sigmoid()
        noisy = {"hidden_states": ((1 - level) * latents + level * noise).to(dtype), "timestep": level}
        self._optimizer.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            (prediction,) = self.model(**self._inputs | noisy)
        torch.autograd.backward(F.mse_loss(prediction.float(), noise - latents))
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()


def interleaved(sides: Sequence[Step], pairs: int, steps: int, device: torch.device) -> list[list[float]]:
    """Seconds a step of each side, in each round after one to warm up. The order is reversed in every other."""
    rounds = []
    for number in range(-1, pairs):
        times = {side: _seconds(side, steps, device) / steps for side in sides[:: (-1) ** (number % 2)]}
        rounds.append([times[side] for side in sides])
    return rounds[1:]


def _seconds(step: Step, steps: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start
