"""LoKr: each layer adds the Kronecker product of two small matrices to its frozen weight.

`lorapod.config.lokr` has their shapes. They are fp32 parameters. A pass computes with copies in the activations' dtype,
which are all made at its start.
"""

import collections
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorapod.config.lokr import group_count, lokr_shape
from lorapod.config.schema import SQUARE_FACTOR, NetworkConfig
from lorapod.models import Expert, Model
from lorapod_trainer.layers.lokr import LokrLinear
from lorapod_trainer.layers.lora import Layout
from lorapod_trainer.layers.stacking import cast_and_stack
from lorapod_trainer.model.adapters.base import Adapter, FileStem, layers_to_train
from lorapod_trainer.model.adapters.lora_reader import LayerTensors, file_error, read_trained_layers

_Matrices = dict[str, Tensor]  # of one layer, by their names in a file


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
        self._dtype = dtype
        self._file_stem = file_stem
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

    def file_tensors(self) -> dict[str, Tensor]:
        """Return each layer's matrices. They include alpha / rank, so the file needs no alpha."""
        return {
            f"{self._file_stem(name)}.{role}": matrix.detach() * self._scales.get(role, 1)
            for name, layer in self.layers.items()
            for role, matrix in layer.matrices.items()
        }

    def load_file_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for name, layer in self.layers.items():
            stem = self._file_stem(name)
            self._set_matrices(layer, {role: tensors[f"{stem}.{role}"] for role in layer.matrices})

    def load_file(self, path: Path, model: Model, expert: Expert) -> list[str]:
        tensors_by_layer, warnings = read_trained_layers(path, model, expert, self.layers, self._file_stem)
        in_file = {
            name: _read_matrices(path, name, self.layers[name], tensors_by_layer[name]) for name in tensors_by_layer
        }
        self._check_factor(path, in_file)
        for name, matrices in in_file.items():
            layer = self.layers[name]
            self._set_matrices(layer, _in_layers_form(path, layer, matrices))
        return warnings

    @staticmethod
    def file_metadata(network: NetworkConfig) -> dict[str, Any]:
        options = {"algo": "lokr", "factor": network.lokr_factor, "full_matrix": network.lokr_full_rank}
        metadata: dict[str, Any] = {"ss_network_module": "lycoris.kohya", "ss_network_args": options}
        if network.has_rank:
            metadata |= {"ss_network_dim": network.lora_rank, "ss_network_alpha": network.lora_rank}
        return metadata

    def _check_factor(self, path: Path, in_file: Mapping[str, _Matrices]) -> None:
        """Raise unless the file cuts every layer into the same groups as this job. Name the factor that does."""
        groups = {self.layers[name]: tuple(matrices["lokr_w1"].shape) for name, matrices in in_file.items()}
        if all(counts == layer.shape.matrices["lokr_w1"] for layer, counts in groups.items()):
            return
        for factor in (SQUARE_FACTOR, max(map(max, groups.values()))):
            if all(
                counts == (group_count(layer.out_features, factor), group_count(layer.in_features, factor))
                for layer, counts in groups.items()
            ):
                raise file_error(path, f"has another factor than this job. Set network.lokr_factor to {factor}")
        raise file_error(path, "has layers of different factors. Give a LoKr that was trained with one factor")

    @torch.no_grad()
    def _set_matrices(self, layer: LokrLinear, matrices: _Matrices) -> None:
        """Copy a file's matrices into a layer. If their rank is lower, the rest of the layer stays as it is."""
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


def _read_matrices(path: Path, name: str, layer: LokrLinear, tensors: LayerTensors) -> _Matrices:
    """Return a file's matrices for one layer: a whole w1 with the alpha applied, and w2 whole or in two parts."""
    matrices = {role: tensor.float() for role, tensor in tensors.items() if role.startswith("lokr_")}
    w1_shape = _shape_of(matrices, "lokr_w1")
    w2_shape = _shape_of(matrices, "lokr_w2")
    if (w1_shape[0] * w2_shape[0], w1_shape[1] * w2_shape[1]) != (layer.out_features, layer.in_features):
        raise file_error(path, f"does not fit this transformer (at {name}). Give a LoKr that was made for this model")
    w1 = _whole(matrices, "lokr_w1")
    # Without a rank the alpha means nothing. ostris/ai-toolkit then writes one that is infinite in fp16.
    low_rank = matrices.get("lokr_w2_b", matrices.get("lokr_w1_b"))
    if low_rank is not None and "alpha" in tensors:
        w1 = w1 * tensors["alpha"].float() / len(low_rank)
    matrices = {"lokr_w1": w1} | {role: matrix for role, matrix in matrices.items() if role.startswith("lokr_w2")}
    if not all(matrix.isfinite().all() for matrix in matrices.values()):
        raise file_error(path, f"has NaN or infinite weights (at {name}). Give another LoKr")
    return matrices


def _shape_of(matrices: _Matrices, role: str) -> tuple[int, ...]:
    """Return the shape of a matrix that a file holds whole or in two parts, or (0, 0) if it holds neither."""
    match [tuple(matrices[name].shape) if name in matrices else None for name in (role, f"{role}_a", f"{role}_b")]:
        case [(height, width), None, None]:
            return height, width
        case [None, (height, rank), (other_rank, width)] if rank == other_rank:
            return height, width
    return 0, 0


def _whole(matrices: _Matrices, role: str) -> Tensor:
    return matrices[role] if role in matrices else matrices[f"{role}_a"] @ matrices[f"{role}_b"]


def _in_layers_form(path: Path, layer: LokrLinear, matrices: _Matrices) -> _Matrices:
    """Multiply the parts of w2 if the layer trains it whole. Raise if the layer's rank is too low for the file."""
    rank = layer.shape.rank
    if rank is None:
        return {role: _whole(matrices, role) for role in layer.matrices}
    if "lokr_w2" in matrices:
        raise file_error(
            path,
            f"has layers of full rank, but this job has rank {rank}. "
            "Remove lora_rank, and set network.lokr_full_rank to true",
        )
    file_rank = len(matrices["lokr_w2_b"])
    if file_rank > rank:
        raise file_error(
            path, f"has rank {file_rank}, but this job has rank {rank}. Set lora_rank to {file_rank} or more"
        )
    return matrices
