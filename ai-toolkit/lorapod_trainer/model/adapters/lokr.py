"""LoKr: each layer adds the Kronecker product of two small matrices to its frozen weight.

`lorapod.config.lokr` has their shapes. They are fp32 parameters. A pass computes with copies in the activations' dtype,
which are all made at its start.
"""

import collections
import math
from typing import Any

import torch
from torch import Tensor, nn

from lorapod.config.lokr import lokr_shape
from lorapod.config.schema import NetworkConfig
from lorapod_trainer.layers.lokr import LokrLinear
from lorapod_trainer.layers.lora import Layout
from lorapod_trainer.layers.stacking import cast_and_stack
from lorapod_trainer.model.adapters.base import Adapter, FileStem, layers_to_train
from lorapod_trainer.model.adapters.lora_reader import Matrices, whole


class Lokr(Adapter):
    def __init__(
        self,
        transformer: nn.Module,
        layout: Layout,
        network: NetworkConfig,
        dtype: torch.dtype,
        generator: torch.Generator,
        file_stem: FileStem,
    ) -> None:
        super().__init__(transformer, layout, network, dtype, generator, file_stem)
        # As in LyCORIS, alpha counts only in a layer that has a rank.
        self._scales = {"lokr_w2_b": network.lora_alpha / network.lora_rank}
        self.layers: dict[str, LokrLinear] = {}
        self._named_parameters: dict[str, nn.Parameter] = {}
        self._layers_with: dict[str, list[LokrLinear]] = collections.defaultdict(list)  # by a matrix's name
        for name, frozen in layers_to_train(transformer, layout, network).items():
            layer = LokrLinear(frozen, lokr_shape(network, frozen.out_features, frozen.in_features))
            _initialise(layer, generator)
            transformer.set_submodule(name, layer)
            self.layers[name] = layer
            for role, matrix in layer.matrices.items():
                self._named_parameters[f"{name}.{role}"] = matrix
                self._layers_with[role].append(layer)
        transformer.register_forward_pre_hook(self._begin_pass)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return self._named_parameters

    def dropouts(self) -> list[nn.Module]:
        return []

    def _trained_tensors(self) -> dict[str, Tensor]:
        """Return each layer's matrices. They include alpha / rank, so the file needs no alpha."""
        return {
            f"{self._file_stem(name)}.{role}": matrix.detach() * self._scales.get(role, 1)
            for name, layer in self.layers.items()
            for role, matrix in layer.matrices.items()
        }

    @staticmethod
    def file_metadata(network: NetworkConfig) -> dict[str, Any]:
        options = {"algo": "lokr", "factor": network.lokr_factor, "full_matrix": network.lokr_full_rank}
        metadata: dict[str, Any] = {"ss_network_module": "lycoris.kohya", "ss_network_args": options}
        if network.has_rank:
            metadata |= {"ss_network_dim": network.lora_rank, "ss_network_alpha": network.lora_rank}
        return metadata

    @torch.no_grad()
    def _start_layer(self, layer: LokrLinear, matrices: Matrices) -> None:
        if layer.shape.rank is None:
            matrices = {role: whole(matrices, role) for role in layer.matrices}
        for role, matrix in matrices.items():
            height, width = matrix.shape
            layer.matrices[role][:height, :width] = matrix / self._scales.get(role, 1)

    def _begin_pass(self, *_: Any) -> None:
        """Give each layer its copies. The scales are folded in here, so that no compiled graph depends on them."""
        # Drop the last pass's copies first. They keep its autograd nodes alive, which belong to its CUDA stream.
        for layer in self.layers.values():
            layer.current.clear()
        scales = self._scales | {"lokr_w1": self.strength}
        for role, layers in self._layers_with.items():
            copies = cast_and_stack([[layer.matrices[role]] for layer in layers], self._dtype, scales.get(role, 1))
            for layer, copy in zip(layers, copies, strict=True):
                layer.current[role] = copy


@torch.no_grad()
def _initialise(layer: LokrLinear, generator: torch.Generator) -> None:
    """Give every matrix but the last a random start. The last stays zero, and so does their product."""
    *random_matrices, _ = layer.matrices.values()
    for matrix in random_matrices:
        matrix.copy_(nn.init.kaiming_uniform_(torch.empty(matrix.shape), a=math.sqrt(5), generator=generator))
