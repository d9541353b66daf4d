"""What training, saving and sampling need from an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lorapod.config.schema import NetworkConfig
from lorapod.core.errors import JobError
from lorapod.models.lora_names import LoraNames
from lorapod_trainer.layers.lora import Layout
from lorapod_trainer.model.adapters.kept import KeptLayers
from lorapod_trainer.model.adapters.lora_reader import Matrices

FileStem = Callable[[str], str]  # turns a layer's name in the transformer into its name in a file


class Adapter(ABC):
    """The trainable weights on one transformer. A new adapter does not change what the transformer computes."""

    strength: float = 1.0  # multiplies the adapter's effect, from the next pass on
    layers: dict[str, Any]  # those that are trained, by their full names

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
        self._dtype = dtype
        self._file_stem = file_stem
        self.kept = KeptLayers(transformer, dtype, lambda: self.strength)

    @abstractmethod
    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Return the fp32 parameters in a fixed order. Checkpoints store them under these names."""

    def parameters(self) -> list[nn.Parameter]:
        return list(self.named_parameters().values())

    @abstractmethod
    def dropouts(self) -> list[nn.Module]:
        """Return the modules that apply dropout, so that an evaluation can switch them off."""

    def file_tensors(self) -> dict[str, Tensor]:
        """Return the tensors of the adapter's file, by key. They may share memory with the parameters."""
        return self._trained_tensors() | self.kept.file_tensors(self._file_stem)

    @abstractmethod
    def _trained_tensors(self) -> dict[str, Tensor]:
        """Return the file's tensors for the layers that are trained."""

    def start_from(self, layers: Mapping[str, Matrices], names: LoraNames) -> None:
        """Take the layers of a file of this adapter's kind. The adapter's rank and factor must suit the file.

        Afterwards the transformer computes what it would with that file at strength 1.
        """
        for name, matrices in layers.items():
            if name in self.layers:
                self._start_layer(self.layers[name], matrices)
            else:
                self.kept.add(name, matrices, names)

    @abstractmethod
    def _start_layer(self, layer: Any, matrices: Matrices) -> None:
        """Copy a file's matrices into a layer. If their rank is lower, the rest of the layer stays as it is."""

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
