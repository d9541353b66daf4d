"""Each expert's adapter as it was at its lowest validation loss."""

import contextlib
from collections.abc import Collection, Iterator

from lorapod_trainer.batch import Tensors
from lorapod_trainer.model.denoiser import Denoiser


class BestWeights:
    """A copy of the best weights on the host. Checkpoints include it, so its file can be written again."""

    def __init__(self, denoiser: Denoiser, saved: dict[str, Tensors], *, writes: bool) -> None:
        """Start from the weights that a checkpoint `saved`. A process that writes no files keeps none."""
        self._denoiser = denoiser
        self._writes = writes
        self.tensors = saved if writes else {}  # each expert's file tensors in fp32, by the expert's component

    def keep(self, expert_names: Collection[str]) -> None:
        """Take these experts' current weights as their best. The copy is new memory, as a save may read the old."""
        if not self._writes:
            return
        for expert, adapter in self._denoiser.adapters.items():
            if (expert.name or "") in expert_names:
                self.tensors[expert.component] = {
                    key: tensor.to("cpu", copy=True) for key, tensor in adapter.file_tensors().items()
                }

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give the adapters their best weights inside the block. In a process that writes nothing, none change."""
        current = {weight: weight.detach().to("cpu", copy=True) for weight in self._denoiser.parameters()}
        try:
            for expert, adapter in self._denoiser.adapters.items():
                if self.tensors.get(expert.component):
                    adapter.load_file_tensors(self.tensors[expert.component])
            yield
        finally:
            for weight, value in current.items():
                weight.data.copy_(value)
