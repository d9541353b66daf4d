"""The layers of a starting file that a job does not train, such as embedders, refiners and filtered layers.

They stay as they are. They act with the adapter, at its strength, and are saved with it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lorapod.models.lora_names import LoraNames
from lorapod_trainer.layers.linear import Branch, FrozenLinear
from lorapod_trainer.model.adapters.branches import branch_for
from lorapod_trainer.model.adapters.lora_reader import Matrices, swap_halves

_SUFFIXES = {"down": "lora_A.weight", "up": "lora_B.weight"}  # a LoKr's are its roles


class KeptLayers:
    def __init__(self, transformer: nn.Module, dtype: torch.dtype, strength: Callable[[], float]) -> None:
        self._transformer = transformer
        self._dtype = dtype
        self._strength = strength
        self._matrices: dict[str, Matrices] = {}  # on the host, by the layer's name
        self._copies: dict[str, Matrices] = {}  # those that ComfyUI needs, by their name in a file
        self._branches: list[tuple[Branch, Tensor]] = []  # each with its `up` at strength 1

    def __len__(self) -> int:
        return len(self._matrices)

    def add(self, name: str, matrices: Matrices, names: LoraNames) -> None:
        """Add a frozen branch to a layer that has no adapter."""
        layer = self._transformer.get_submodule(name)
        assert isinstance(layer, FrozenLinear)
        branch = branch_for(layer, matrices, self._dtype)
        layer.branches.append(branch)
        if not self._branches:
            self._transformer.register_forward_pre_hook(self._begin_pass)
        self._branches.append((branch, branch.up))
        self._matrices[name] = matrices

        original = names.name_for_comfyui(name)
        if original is None:
            return
        stem = f"lora_unet_{original.replace('.', '_')}"  # diffusers passes over a key of this form
        if original != names.swapped:
            self._copies[stem] = matrices
        elif "up" in matrices:  # a LoKr's rows cannot be reordered
            self._copies[stem] = matrices | {"up": swap_halves(matrices["up"])}

    def file_tensors(self, file_stem: Callable[[str], str]) -> dict[str, Tensor]:
        layers = {file_stem(name): matrices for name, matrices in self._matrices.items()} | self._copies
        return {
            f"{stem}.{_SUFFIXES.get(role, role)}": matrix.clone()  # safetensors refuses tensors that share memory
            for stem, matrices in layers.items()
            for role, matrix in matrices.items()
        }

    def _begin_pass(self, *_: Any) -> None:
        """Fold the strength into each branch, so that no compiled graph depends on it."""
        strength = self._strength()
        for branch, up in self._branches:
            if strength != 1:
                branch.up = up * strength
            elif branch.up is not up:
                branch.up = up
