"""A frozen LoRA that is part of the base while training, such as FLUX.1 [schnell]'s training adapter."""

import functools
import re
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from lorapod.errors import JobError
from lorapod_trainer.lora import add_low_rank

_KEY = re.compile(r"(?:transformer\.|diffusion_model\.)?(.+)\.lora_([AB])\.weight")


class FrozenAdapter:
    """Stays unmerged, at scale 1: it can be switched off exactly, and bf16 does not round it away."""

    def __init__(self, transformer: nn.Module, path: Path, dtype: torch.dtype) -> None:
        self.enabled = True
        modules = dict(transformer.named_modules())
        pairs: dict[str, dict[str, Tensor]] = {}
        for key, tensor in safetensors.torch.load_file(path).items():
            if match := _KEY.fullmatch(key):
                pairs.setdefault(match[1], {})[match[2]] = tensor
            elif not key.endswith(".alpha"):
                raise _misfit(path, key)
        for name, pair in pairs.items():
            layer, down, up = modules.get(name), pair.get("A"), pair.get("B")
            if not isinstance(layer, nn.Linear) or down is None or up is None:
                raise _misfit(path, name)
            if (*up.shape, *down.shape[1:]) != (layer.out_features, len(down), layer.in_features):
                raise _misfit(path, name)
            down, up = (matrix.to(layer.weight.device, dtype) for matrix in (down, up))
            layer.register_forward_hook(functools.partial(self._add, down, up))

    def _add(self, down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return add_low_rank(output, inputs[0], down, up, 1.0) if self.enabled else output


def _misfit(path: Path, key: str) -> JobError:
    return JobError(
        "weights",
        f"The adapter {path} does not fit this transformer (at {key}): set assistant_lora_path to one made for it.",
    )
