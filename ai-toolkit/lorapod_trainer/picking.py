"""Each expert's LoRA as it was at its lowest held-out loss. Checkpoints carry it, so it outlives its file."""

from collections.abc import Collection

import torch
from torch import Tensor

from lorapod_trainer.denoiser import Denoiser
from lorapod_trainer.export import lora_tensors
from lorapod_trainer.host import HostCopies


class Picks:
    def __init__(self, denoiser: Denoiser, saved: dict[str, dict[str, Tensor]], *, writes: bool) -> None:
        self._denoiser, self._writes = denoiser, writes
        self.tensors = saved if writes else {}  # by the expert's component, in fp32, under their names in a file

    def keep(self, experts: Collection[str]) -> None:
        """In new memory, as a save may be reading the old."""
        for expert in self._denoiser.loras:
            if self._writes and (expert.name or "") in experts:
                self.tensors[expert.component] = lora_tensors(self._denoiser, expert, HostCopies(), torch.float32)
