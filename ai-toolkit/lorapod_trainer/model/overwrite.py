"""Replacing a loaded transformer's frozen weights by others of the same shapes.

The values are written into the memory that holds the old ones. So there is no second model, and adapters, joined
layers, compiled blocks and CUDA graphs stay valid. The first files give the first bits again.
"""

import contextlib
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lorapod.core.threads import prefetched
from lorapod.process import liveness
from lorapod_trainer.families import Family
from lorapod_trainer.layers.linear import FrozenLinear
from lorapod_trainer.model.load import READERS, empty_transformer
from lorapod_trainer.runtime.weight_files import Weights


@torch.no_grad()
def overwrite_frozen(family: Family, transformer: nn.Module, weights: Weights, should_stop: Callable[[], bool]) -> bool:
    """Overwrite every frozen weight. Return False if it was stopped, which like an error leaves a mixture."""
    empty = empty_transformer(family, weights.config)
    empty_parameters = dict(empty.named_parameters())

    def read(name: str) -> Tensor:
        return weights.read(name, empty_parameters[name])

    with contextlib.closing(prefetched(read, empty_parameters, ahead=READERS, threads=READERS)) as tensors:
        for _, names in itertools.groupby(empty_parameters, family.layout.block_of):
            if should_stop():
                return False
            for name in names:
                liveness.report_work()
                module_name, _, key = name.rpartition(".")
                module = transformer.get_submodule(module_name)
                if isinstance(empty.get_submodule(module_name), nn.Linear):
                    _overwrite_in_linear(module, key, next(tensors), family.device)
                else:
                    module.get_parameter(key).copy_(next(tensors))
    return True


def _overwrite_in_linear(module: nn.Module, key: str, tensor: Tensor, device: torch.device) -> None:
    """Overwrite the weight or the bias of a Linear layer, which may be inside an adapter's layer."""
    layer = next(inner for inner in module.modules() if isinstance(inner, FrozenLinear))
    if key == "weight":
        layer.overwrite(tensor.to(device))
    else:
        layer.get_parameter(key).copy_(tensor)
