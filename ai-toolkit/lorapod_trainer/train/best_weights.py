"""Each expert's adapter as it was at the save with the best scores."""

from lorapod_trainer.batch import Tensors
from lorapod_trainer.model.denoiser import Denoiser


class BestWeights:
    """A copy of the best weights on the host. Checkpoints include it, so its file can be written again."""

    def __init__(self, denoiser: Denoiser, saved: dict[str, Tensors], *, writes: bool) -> None:
        """Start from the weights that a checkpoint `saved`. A process that writes no files keeps none."""
        self._denoiser = denoiser
        self._writes = writes
        self.tensors = saved if writes else {}  # each expert's file tensors in fp32, by the expert's component

    def keep(self) -> None:
        """Take the current weights as the best. The copy is new memory, as a save may read the old."""
        if not self._writes:
            return
        for expert, adapter in self._denoiser.adapters.items():
            self.tensors[expert.component] = {
                key: tensor.to("cpu", copy=True) for key, tensor in adapter.file_tensors().items()
            }
