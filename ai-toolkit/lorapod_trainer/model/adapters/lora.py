"""LoRA: each layer adds the product of two small matrices to its frozen weight.

The `down` matrix is called A in a file, and the `up` matrix B. Both are fp32 parameters. A pass computes with copies
in the activations' dtype, which are all made at its start.
"""

import collections
import math
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from lorapod.config.schema import NetworkConfig
from lorapod_trainer.layers.linear import JoinedLinears
from lorapod_trainer.layers.lora import PEFT_NAME, Layout, LoraLinear
from lorapod_trainer.layers.stacking import cast_and_stack, unstack
from lorapod_trainer.model.adapters.base import Adapter, FileStem, layers_to_train
from lorapod_trainer.model.adapters.lora_reader import Matrices


class Lora(Adapter):
    def __init__(
        self,
        transformer: nn.Module,
        layout: Layout,
        network: NetworkConfig,
        dtype: torch.dtype,
        generator: torch.Generator,
        file_stem: FileStem,
    ) -> None:
        """Add the LoRA. This joins the frozen weights of `layout.shared_inputs`, so they must not move afterwards."""
        super().__init__(transformer, layout, network, dtype, generator, file_stem)
        self.layers = _inject_layers(transformer, layout, network)
        self._scale = network.lora_alpha / network.lora_rank
        self._modulations_use_silu = layout.modulations_use_silu
        self._named_parameters: dict[str, nn.Parameter] = {}
        for name, layer in self.layers.items():
            _initialise(layer, generator)
            self._named_parameters[f"{name}.down"] = layer.down
            self._named_parameters[f"{name}.up"] = layer.up

        self._groups, self._modulations = _group_layers(self.layers, layout)
        for group in self._groups:
            if len(group) > 1:
                group[0].joined = JoinedLinears([layer.base_layer for layer in group])
        self._down_stacks = [[layer.down for layer in group] for group in (*self._groups, *self._modulations)]
        self._up_stacks = [[layer.up for layer in group] for group in (*self._groups, *self._modulations)]
        self._modulation_weights: list[tuple[Tensor, Tensor]] = []
        self._pass_weights = [layer.current for layer in self.layers.values()]
        transformer.register_forward_pre_hook(self._begin_pass)
        if self._modulations and layout.time_embedder:
            transformer.get_submodule(layout.time_embedder).register_forward_hook(self._compute_modulations)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return self._named_parameters

    def dropouts(self) -> list[nn.Module]:
        return [layer.lora_dropout for layer in self.layers.values()]

    def _trained_tensors(self) -> dict[str, Tensor]:
        """Return each layer's A and B. B includes alpha / rank, because loaders disagree on how to read an alpha."""
        tensors = {}
        for name, layer in self.layers.items():
            down_key, up_key = self._file_keys(name)
            up = layer.up.detach()
            tensors[down_key] = layer.down.detach()
            tensors[up_key] = up if self._scale == 1 else up * self._scale
        return tensors

    @staticmethod
    def file_metadata(network: NetworkConfig) -> dict[str, Any]:
        # The job's alpha is already in the weights, and some loaders would apply it again.
        return {"ss_network_dim": network.lora_rank, "ss_network_alpha": network.lora_rank}

    def _file_keys(self, layer_name: str) -> tuple[str, str]:
        stem = self._file_stem(layer_name)
        return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"

    @torch.no_grad()
    def _start_layer(self, layer: LoraLinear, matrices: Matrices) -> None:
        rank = len(matrices["down"])
        layer.down[:rank] = matrices["down"]
        layer.up[:, :rank] = matrices["up"] / self._scale

    def _begin_pass(self, *_: Any) -> None:
        """Give each layer its copies. The scale is folded in here, so that no compiled graph depends on it."""
        # Drop the last pass's copies first. They keep its autograd nodes alive, which belong to its CUDA stream.
        self._modulation_weights = []
        for weights in self._pass_weights:
            weights.down = weights.up = weights.offset = None
        downs = iter(cast_and_stack(self._down_stacks, self._dtype))
        ups = iter(cast_and_stack(self._up_stacks, self._dtype, scale=self._scale * self.strength))
        for group in self._groups:
            group[0].current.down = next(downs)
            group[0].current.up = next(ups)
        self._modulation_weights = list(zip(downs, ups, strict=True))

    def _compute_modulations(self, _embedder: nn.Module, _inputs: Any, embedding: Tensor) -> None:
        """Compute the LoRA's output for the modulations of all blocks, in two products for each width."""
        activated = F.silu(embedding) if self._modulations_use_silu else embedding
        for group, (down, up) in zip(self._modulations, self._modulation_weights, strict=True):
            low_ranks = F.linear(activated, down).unflatten(1, (len(group), -1))  # (batch, layers, rank)
            low_ranks = group[0].lora_dropout[PEFT_NAME](low_ranks)
            ups = up.unflatten(0, (len(group), -1))  # (layers, out_features, rank)
            offsets = torch.bmm(low_ranks.transpose(0, 1), ups.transpose(1, 2))
            # Each gets memory of its own: a compiled block would tell a slice at offset 0 from the others.
            for layer, offset in zip(group, unstack(offsets), strict=True):
                layer.current.offset = offset


def _inject_layers(transformer: nn.Module, layout: Layout, network: NetworkConfig) -> dict[str, Any]:
    """Replace each Linear layer that is to be trained by a `LoraLinear`, and return those by name."""
    # peft gets full names, because the suffix `proj_out` would also match the final layer.
    names = list(layers_to_train(transformer, layout, network))
    config = LoraConfig(
        r=network.lora_rank,
        lora_alpha=network.lora_alpha,
        lora_dropout=network.dropout,
        target_modules=names,
        init_lora_weights=False,  # `_initialise` replaces the matrices
    )
    config._register_custom_module({nn.Linear: LoraLinear})
    inject_adapter_in_model(config, transformer, PEFT_NAME, low_cpu_mem_usage=True)
    return {name: transformer.get_submodule(name) for name in names}


def _initialise(layer: LoraLinear, generator: torch.Generator) -> None:
    """Create the layer's matrices. peft would give them the frozen weight's dtype and an unseeded start."""
    device = layer.base_layer.weight.device
    down = nn.init.kaiming_uniform_(torch.empty(layer.down.shape), a=math.sqrt(5), generator=generator)
    layer.lora_A[PEFT_NAME].weight = nn.Parameter(down.to(device))
    layer.lora_B[PEFT_NAME].weight = nn.Parameter(torch.zeros(layer.up.shape, device=device))


def _group_layers(layers: dict[str, Any], layout: Layout) -> tuple[list[list[Any]], list[list[Any]]]:
    """Return the groups of layers that share their products, and the modulations grouped by width.

    Most layers are a group of one.
    """
    groups: list[list[Any]] = []
    modulations: dict[int, list[Any]] = collections.defaultdict(list)
    grouped: set[str] = set()
    for block in dict.fromkeys(layout.block_of(name) for name in layers):
        for shared in layout.shared_inputs:
            names = [f"{block}.{name}" for name in shared]
            if all(name in layers for name in names):
                groups.append([layers[name] for name in names])
                grouped.update(names)
    for name, layer in layers.items():
        if name.removeprefix(f"{layout.block_of(name)}.") in layout.modulations:
            modulations[layer.out_features].append(layer)
        elif name not in grouped:
            groups.append([layer])
    return groups, list(modulations.values())
