"""An exponential moving average of the trained weights. Saves, evaluations and previews use it."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


class Ema:
    def __init__(self, parameters: Sequence[nn.Parameter], decay: float) -> None:
        self.averages = {parameter: parameter.detach().clone() for parameter in parameters}
        self._decay = decay

    @torch.no_grad()
    def update(self, moved: Sequence[nn.Parameter], skipped: Tensor) -> None:
        """Update only what the optimiser moved, so that an idle expert's average does not forget its past.

        `skipped` is on the device. If it is 1, nothing changes.
        """
        averages = [self.averages[parameter] for parameter in moved]
        changes = torch._foreach_sub(list(moved), averages)
        torch._foreach_mul_(changes, (1 - skipped) * (1 - self._decay))
        torch._foreach_add_(averages, changes)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give the parameters their averages inside the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for parameter, average in self.averages.items():
            self.averages[parameter] = parameter.data
            parameter.data = average
