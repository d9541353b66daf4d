"""Each expert's LoRA as it was at its lowest held-out loss. Checkpoints carry it, so it outlives its file."""

from collections.abc import Collection

import torch
from torch import Tensor

from lorapod_trainer.denoiser import Denoiser


class Picks:
    def __init__(self, denoiser: Denoiser, saved: dict[str, dict[str, Tensor]], *, writes: bool) -> None:
        self._denoiser, self._writes = denoiser, writes
        self.tensors = saved if writes else {}  # by the expert's component, in fp32, under their names in a file

    def keep(self, experts: Collection[str]) -> None:
        """In new memory, as a save may be reading the old."""
        for expert, lora in self._denoiser.loras.items():
            if self._writes and (expert.name or "") in experts:
                self.tensors[expert.component] = {
                    f"{self._denoiser.family.lora_stem(name)}.lora_{letter}.weight": matrix.to(
                        "cpu", torch.float32, copy=True
                    )
                    for name, pair in lora.matrices().items()
                    for letter, matrix in zip("AB", pair, strict=True)
                }
