"""The trainable LoRA on one transformer.

Its weights are fp32 parameters, two for each layer. A pass computes with copies in the activations' dtype, which
are all made at its start. Layers that read the same input get one stacked copy, so they share their matrix products.
"""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from torch import Tensor, nn

from lorapod.config.schema import NetworkConfig
from lorapod.core.errors import JobError
from lorapod_trainer.layers.linear import JoinedLinears
from lorapod_trainer.layers.lora_product import lora_product
from lorapod_trainer.layers.stacking import cast_and_stack, unstack

_ADAPTER = "default"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a transformer's LoRA goes, and which of its layers read the same input."""

    blocks: tuple[str, ...]  # the module lists whose Linears get a LoRA
    # Layers of one block that its attention processor runs together, through `project`.
    shared_inputs: tuple[tuple[str, ...], ...] = ()
    # Layers of every block that read the SiLU of `time_embedder`'s output.
    modulations: tuple[str, ...] = ()
    time_embedder: str | None = None


class _PassWeights:
    """What a layer computes with in the current pass. It is no module, as setting a module's attributes is slow."""

    # The first of several layers that share an input has the stacks of all of their matrices.
    down: Tensor | None = None
    up: Tensor | None = None  # with the LoRA's scale folded in
    offset: Tensor | None = None  # for a modulation, the LoRA's whole output: (batch, out_features)


class LoraLinear(lora.Linear):
    """Computes in bf16, where peft would cast the large activations to fp32.

    Autocast would avoid that too, but would also lower the layers that Wan keeps in fp32.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.current: Any = _PassWeights()
        self.has_dropout = isinstance(self.lora_dropout[_ADAPTER], nn.Dropout)
        self.joined: JoinedLinears | None = None  # in the first of several layers that share an input

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base, current = self.base_layer, self.current
        if current.offset is not None:
            return base(x) + current.offset
        rows = x.reshape(-1, self.in_features)
        if base.is_quantised or self.has_dropout or base.active_branches:
            low_rank = F.linear(self.lora_dropout[_ADAPTER](rows), current.down)
            output = base.product(rows).addmm_(low_rank, current.up.t())
        else:
            output = lora_product(rows, base.weight, base.bias, current.down, current.up, 1)
        return output.view(*x.shape[:-1], self.out_features)

    @property
    def down(self) -> nn.Parameter:
        return self.lora_A[_ADAPTER].weight

    @property
    def up(self) -> nn.Parameter:
        return self.lora_B[_ADAPTER].weight


def project(layers: Sequence[Any], x: Tensor) -> list[Tensor]:
    """Apply one of `Layout.shared_inputs` to its input. The layers may or may not have a LoRA."""
    first = layers[0]
    if not isinstance(first, LoraLinear) or first.joined is None:
        return [layer(x) for layer in layers]
    rows = x.reshape(-1, first.in_features)
    joined, current = first.joined, first.current
    outputs = lora_product(rows, joined.weight, joined.bias, current.down, current.up, len(layers))
    return [
        layer.base_layer.add_branches(output, rows).unflatten(0, x.shape[:-1])
        for layer, output in zip(layers, outputs.split(first.out_features, dim=1), strict=True)
    ]


class Lora:
    def __init__(
        self,
        transformer: nn.Module,
        layout: Layout,
        network: NetworkConfig,
        dtype: torch.dtype,
        generator: torch.Generator,
    ) -> None:
        """The frozen layers of each of `layout.shared_inputs` are joined, so they must stay where they are."""
        names = _target_names(transformer, layout.blocks, network)
        config = LoraConfig(
            r=network.lora_rank, lora_alpha=network.lora_alpha, lora_dropout=network.dropout, target_modules=names
        )
        config._register_custom_module({nn.Linear: LoraLinear})
        inject_adapter_in_model(config, transformer, _ADAPTER, low_cpu_mem_usage=True)
        self.layers: dict[str, Any] = {name: transformer.get_submodule(name) for name in names}
        self.strength = 1.0
        self._scale = network.lora_alpha / network.lora_rank
        self._dtype = dtype
        # Made here rather than by peft, which would give them the base's dtype and an unseeded start.
        for layer in self.layers.values():
            device = layer.base_layer.weight.device
            down = nn.init.kaiming_uniform_(torch.empty(layer.down.shape), a=math.sqrt(5), generator=generator)
            layer.lora_A[_ADAPTER].weight = nn.Parameter(down.to(device))
            layer.lora_B[_ADAPTER].weight = nn.Parameter(torch.zeros(layer.up.shape, device=device))
        self._named_parameters = {
            f"{name}.{part}": getattr(layer, part) for name, layer in self.layers.items() for part in ("down", "up")
        }

        # With dropout each layer drops other values of its input, so none can share a product.
        sharing = Layout(blocks=layout.blocks) if network.dropout else layout
        self._groups, self._modulations = _group_layers(self.layers, sharing)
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

    def parameters(self) -> list[nn.Parameter]:
        return list(self._named_parameters.values())

    @torch.no_grad()
    def load(self, name: str, down: Tensor, up: Tensor) -> None:
        """The inverse of `matrices`. Ranks beyond theirs keep their start, which adds nothing."""
        self.layers[name].down[: len(down)] = down
        self.layers[name].up[:, : len(down)] = up / self._scale

    def matrices(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each layer's A and B, with alpha / rank folded into B: loaders disagree on how to read an alpha."""
        pairs = {name: (layer.down.detach(), layer.up.detach()) for name, layer in self.layers.items()}
        return pairs if self._scale == 1 else {name: (down, up * self._scale) for name, (down, up) in pairs.items()}

    def _begin_pass(self, *_: Any) -> None:
        """Give each layer its copies. The scale is folded in here, so that no compiled graph depends on it."""
        # The last pass's copies go first. They keep its autograd nodes alive, which belong to its CUDA stream.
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
        activated = F.silu(embedding)
        for group, (down, up) in zip(self._modulations, self._modulation_weights, strict=True):
            low_ranks = F.linear(activated, down).unflatten(1, (len(group), -1))  # (batch, layers, rank)
            ups = up.unflatten(0, (len(group), -1))  # (layers, out_features, rank)
            offsets = torch.bmm(low_ranks.transpose(0, 1), ups.transpose(1, 2))
            # Each gets memory of its own: a compiled block would tell a slice at offset 0 from the others.
            for layer, offset in zip(group, unstack(offsets), strict=True):
                layer.current.offset = offset


def _group_layers(layers: dict[str, Any], layout: Layout) -> tuple[list[list[Any]], list[list[Any]]]:
    """Return the layers that share their products (most are alone), and the modulations by their width."""
    groups: list[list[Any]] = []
    modulations: dict[int, list[Any]] = collections.defaultdict(list)
    grouped: set[str] = set()
    for block in dict.fromkeys(_block_of(name) for name in layers):
        for shared in layout.shared_inputs:
            names = [f"{block}.{name}" for name in shared]
            if all(name in layers for name in names):
                groups.append([layers[name] for name in names])
                grouped.update(names)
    for name, layer in layers.items():
        if name.removeprefix(f"{_block_of(name)}.") in layout.modulations:
            modulations[layer.out_features].append(layer)
        elif name not in grouped:
            groups.append([layer])
    return groups, list(modulations.values())


def _block_of(layer_name: str) -> str:
    return ".".join(layer_name.split(".")[:2])


def _target_names(transformer: nn.Module, blocks: tuple[str, ...], network: NetworkConfig) -> list[str]:
    """Every Linear inside the blocks. Full names, as the suffix `proj_out` would also hit the final layer."""
    names = [
        name
        for name, module in transformer.named_modules()
        if isinstance(module, nn.Linear) and name.split(".")[0] in blocks and network.network_kwargs.admits(name)
    ]
    if not names:
        raise JobError(
            "invalid_request",
            f"network_kwargs leaves no layer to train: its filters must match names such as transformer.{blocks[0]}.0.",
        )
    return names
