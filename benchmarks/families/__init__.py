"""Each family's stock components at full size, for traces that need no files. There is one module for each family."""

import importlib
from typing import Any, Protocol

from lorapod.models import Model
from lorapod.planning.workload import Bucket


class StockShapes(Protocol):
    """What a family's module defines. Each config has only the values that differ from the stock or the default."""

    TINY_CONFIG: dict[str, Any]  # a narrow transformer of five blocks
    SHALLOW_CONFIG: dict[str, Any]  # a transformer of the full width, and of five or six blocks
    VAE_CONFIG: dict[str, Any]  # the stock VAE

    def text_encoders(self, model: Model) -> list[Any]:
        """Build the stock text encoders on the current device. The largest comes last."""

    def encode(self, model: Model, encoder: Any, bucket: Bucket, prompts: int) -> None:
        """Run a batch of prompts through the largest encoder on the meta device, with any pictures that it sees."""


def shapes_of(model: Model) -> StockShapes:
    module: Any = importlib.import_module(f"{__name__}.{model.family}")
    return module
