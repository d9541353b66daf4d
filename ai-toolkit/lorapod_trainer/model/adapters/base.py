"""What training, saving and sampling need from an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorapod.config.schema import NetworkConfig
from lorapod.core.errors import JobError
from lorapod.models import Expert, Model
from lorapod_trainer.layers.lora import Layout

FileStem = Callable[[str], str]  # turns a layer's name in the transformer into its name in a file


class Adapter(ABC):
    """The trainable weights on one transformer. A new adapter does not change what the transformer computes."""

    strength: float = 1.0  # multiplies the adapter's effect, from the next pass on

    @abstractmethod
    def __init__(
        self,
        transformer: nn.Module,
        layout: Layout,
        network: NetworkConfig,
        dtype: torch.dtype,
        generator: torch.Generator,
        file_stem: FileStem,
    ) -> None:
        """Add the adapter to the transformer. It computes in `dtype`, and `generator` gives its random start."""

    @abstractmethod
    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Return the fp32 parameters in a fixed order. Checkpoints store them under these names."""

    def parameters(self) -> list[nn.Parameter]:
        return list(self.named_parameters().values())

    @abstractmethod
    def dropouts(self) -> list[nn.Module]:
        """Return the modules that apply dropout, so that an evaluation can switch them off."""

    @abstractmethod
    def file_tensors(self) -> dict[str, Tensor]:
        """Return the tensors of the adapter's file, by key. They may share memory with the parameters."""

    @abstractmethod
    def load_file_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Set the parameters from what `file_tensors` once returned."""

    @abstractmethod
    def load_file(self, path: Path, model: Model, expert: Expert) -> list[str]:
        """Set the parameters from a file that any trainer may have written, and return warnings.

        Afterwards the transformer computes what it would with that file at strength 1.
        """

    @staticmethod
    @abstractmethod
    def file_metadata(network: NetworkConfig) -> dict[str, Any]:
        """Return the entries of a file's metadata that describe this kind of adapter."""


def layers_to_train(transformer: nn.Module, layout: Layout, network: NetworkConfig) -> dict[str, Any]:
    """Return the Linear layers that get an adapter, by their full names."""
    layers = {
        name: module
        for name, module in transformer.named_modules()
        if isinstance(module, nn.Linear) and layout.block_of(name) and network.network_kwargs.admits(name)
    }
    if not layers:
        raise JobError(
            "invalid_request",
            "network_kwargs leaves no layer to train. "
            f"Change its filters to match layer names such as transformer.{layout.blocks[0]}.0.",
        )
    return layers
