"""A bare diffusers and peft training loop, and a timer that compares it with lorapod's step."""

import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from diffusers.training_utils import cast_training_params
from peft import LoraConfig

from lorapod_trainer import flow
from lorapod_trainer.batch import Batch
from lorapod_trainer.model.adapters.lora import Lora
from lorapod_trainer.model.load import empty_transformer
from lorapod_trainer.train.step import Stepper

Step = Callable[[], object]


class BareLoop:
    """A training step as in diffusers' own scripts: fp32 LoRA weights under autocast, and one batch on the device.

    It trains the same layers as `stepper`, whose frozen weights it shares, so that one GPU holds both.
    """

    def __init__(self, stepper: Stepper, batch: Batch, rank: int) -> None:
        self._family = stepper.denoiser.family
        transformer = stepper.denoiser.transformers[batch.expert]
        lora = stepper.denoiser.adapters[batch.expert]
        assert isinstance(lora, Lora)
        self.model = empty_transformer(self._family, transformer.config)
        frozen = {
            key.replace(".base_layer", ""): value
            for key, value in transformer.state_dict().items()
            if "lora_" not in key
        }
        self.model.load_state_dict(frozen, assign=True)
        self.model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(lora.layers)))
        cast_training_params(self.model.train())
        self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        assert sum(map(torch.numel, self._parameters)) == sum(map(torch.numel, lora.parameters()))
        self._optimizer = torch.optim.AdamW(self._parameters, lr=1e-4, eps=1e-6, fused=True)
        self._batch = batch.map(lambda tensor: tensor.to(self._family.device))

    def __call__(self) -> None:
        device = self._family.device
        dtype = self._family.dtype
        latents = self._batch.latents
        noise = torch.randn_like(latents)
        levels = torch.randn(len(latents), device=device).sigmoid()
        noisy = flow.add_noise(latents, noise, levels).to(dtype)
        self._optimizer.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            prediction = self._family.predict(self.model, noisy, levels, self._batch.conditioning, 1.0)
        torch.autograd.backward(F.mse_loss(prediction.float(), noise - latents))
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()


def interleaved(sides: Sequence[Step], pairs: int, steps: int, device: torch.device) -> list[list[float]]:
    """Time the sides in `pairs` rounds, and return each side's seconds per step in each round.

    A warm-up round comes first. The order of the sides is reversed in every other round.
    """
    rounds = []
    for number in range(-1, pairs):
        order = reversed(sides) if number % 2 else sides
        times = {side: _seconds(side, steps, device) / steps for side in order}
        rounds.append([times[side] for side in sides])
    return rounds[1:]


def _seconds(step: Step, steps: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start
