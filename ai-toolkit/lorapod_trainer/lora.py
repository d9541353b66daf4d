"""The trainable LoRA on one transformer."""

import math
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from torch import Tensor, nn

from lorapod.errors import JobError
from lorapod.jobfile.schema import Network
from lorapod_trainer.linear import add_low_rank

_ADAPTER = "default"


class LoraLinear(lora.Linear):
    """Casts the small fp32 weights to bf16, where peft would cast the large activations to fp32.

    Autocast would avoid that too, but would also lower the layers that Wan keeps in fp32.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        output, dropped = self.base_layer.product(rows), self.lora_dropout[_ADAPTER](rows)
        add_low_rank(output, dropped, self.down.to(x.dtype), self.up.to(x.dtype), self.scale)
        return output.view(*x.shape[:-1], self.out_features)

    @property
    def down(self) -> nn.Parameter:
        return self.lora_A[_ADAPTER].weight

    @property
    def up(self) -> nn.Parameter:
        return self.lora_B[_ADAPTER].weight

    @property
    def scale(self) -> float:
        return self.scaling[_ADAPTER]


class Lora:
    def __init__(
        self, transformer: nn.Module, blocks: tuple[str, ...], network: Network, generator: torch.Generator
    ) -> None:
        names = _target_names(transformer, blocks, network)
        config = LoraConfig(
            r=network.lora_rank, lora_alpha=network.lora_alpha, lora_dropout=network.dropout, target_modules=names
        )
        config._register_custom_module({nn.Linear: LoraLinear})
        inject_adapter_in_model(config, transformer, _ADAPTER, low_cpu_mem_usage=True)
        self.layers: dict[str, Any] = {name: transformer.get_submodule(name) for name in names}
        self._scale = network.lora_alpha / network.lora_rank
        self._strength = 1.0
        # Made here rather than by peft, which would give them the base's dtype and an unseeded start.
        for layer in self.layers.values():
            device = layer.base_layer.weight.device
            down = nn.init.kaiming_uniform_(torch.empty(layer.down.shape), a=math.sqrt(5), generator=generator)
            layer.lora_A[_ADAPTER].weight = nn.Parameter(down.to(device))
            layer.lora_B[_ADAPTER].weight = nn.Parameter(torch.zeros(layer.up.shape, device=device))

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return {
            f"{name}.{part}": getattr(layer, part) for name, layer in self.layers.items() for part in ("down", "up")
        }

    def parameters(self) -> list[nn.Parameter]:
        return list(self.named_parameters().values())

    @torch.no_grad()
    def load(self, name: str, down: Tensor, up: Tensor) -> None:
        """The inverse of `matrices`. Ranks beyond theirs keep their start, which adds nothing."""
        self.layers[name].down[: len(down)] = down
        self.layers[name].up[:, : len(down)] = up / self._scale

    def set_strength(self, strength: float) -> None:
        if strength != self._strength:
            self._strength = strength
            for layer in self.layers.values():
                layer.scaling[_ADAPTER] = self._scale * strength

    def matrices(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each layer's A and B, with alpha / rank folded into B: loaders disagree on how to read an alpha."""
        pairs = {name: (layer.down.detach(), layer.up.detach()) for name, layer in self.layers.items()}
        return pairs if self._scale == 1 else {name: (down, up * self._scale) for name, (down, up) in pairs.items()}


def _target_names(transformer: nn.Module, blocks: tuple[str, ...], network: Network) -> list[str]:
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
