"""Each expert's LoRA as it was at its lowest held-out loss. Checkpoints carry it, so it outlives its file."""

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from lorapod_trainer.model.adapters.save import lora_key, lora_tensors
from lorapod_trainer.model.denoiser import Denoiser
from lorapod_trainer.runtime.host_buffers import HostCopies


class BestWeights:
    def __init__(self, denoiser: Denoiser, saved: dict[str, dict[str, Tensor]], *, writes: bool) -> None:
        self._denoiser, self._writes = denoiser, writes
        self.tensors = saved if writes else {}  # by the expert's component, in fp32, under their names in a file

    def keep(self, experts: Collection[str]) -> None:
        """In new memory, as a save may be reading the old."""
        for expert in self._denoiser.loras:
            if self._writes and (expert.name or "") in experts:
                self.tensors[expert.component] = lora_tensors(self._denoiser, expert, HostCopies(), torch.float32)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the LoRA holds the picks. In a process that writes nothing, it stays as it is."""
        denoiser = self._denoiser
        before = {weight: weight.detach().to("cpu", copy=True) for weight in denoiser.parameters()}
        try:
            for expert, lora in denoiser.loras.items():
                if tensors := self.tensors.get(expert.component):
                    for name in lora.layers:
                        lora.load(name, *(tensors[lora_key(denoiser, name, letter)] for letter in "AB"))
            yield
        finally:
            for weight, value in before.items():
                weight.data.copy_(value)
