"""Adapters: the trainable weights that are added to a frozen transformer.

A new kind of adapter is one module that implements `Adapter`, and one case in `adapter_type`.
"""

from dataclasses import replace

import torch
from torch import nn

from lorapod.config.schema import NetworkConfig
from lorapod.formats.plan import Plan
from lorapod_trainer.families import Family
from lorapod_trainer.model.adapters.base import Adapter
from lorapod_trainer.model.adapters.lokr import Lokr
from lorapod_trainer.model.adapters.lora import Lora

__all__ = ["Adapter", "adapter_type", "add_adapter"]


def adapter_type(network: NetworkConfig) -> type[Adapter]:
    """Return the kind of adapter that the settings ask for."""
    return Lokr if network.is_lokr else Lora


def add_adapter(
    family: Family, transformer: nn.Module, network: NetworkConfig, plan: Plan, generator: torch.Generator
) -> Adapter:
    """Put a new adapter on a transformer that was loaded under `plan`."""
    layout = family.layout
    if not plan.fuses_layers:
        layout = replace(layout, shared_inputs=())
    return adapter_type(network)(transformer, layout, network, family.dtype, generator, family.lora_stem)
