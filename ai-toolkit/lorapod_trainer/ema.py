"""An exponential moving average of the LoRA, which saves and previews use."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn


class Ema:
    def __init__(self, parameters: Sequence[nn.Parameter], decay: float) -> None:
        self.averages = {parameter: parameter.detach().clone() for parameter in parameters}
        self._decay = decay

    @torch.no_grad()
    def update(self, moved: Sequence[nn.Parameter]) -> None:
        """Only what the optimiser moved, so that an idle expert's average does not forget its past."""
        torch._foreach_lerp_([self.averages[parameter] for parameter in moved], list(moved), 1 - self._decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for parameter, average in self.averages.items():
            self.averages[parameter], parameter.data = parameter.data, average
