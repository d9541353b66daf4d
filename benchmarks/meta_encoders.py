"""The stock text encoders on the meta device."""

from typing import Any

import torch
from torch import nn

from benchmarks.families import shapes_of
from benchmarks.full_size import META
from lorapod.models import Model
from lorapod_trainer.transforms.quantising import move_quantised


def empty_encoders(model: Model) -> list[Any]:
    """Build the model's stock text encoders on the meta device. The largest comes last."""
    with META:
        encoders = shapes_of(model).text_encoders(model)
    return [encoder.to(torch.bfloat16).requires_grad_(False).eval() for encoder in encoders]


def quantise(encoder: nn.Module, qtype: str) -> None:
    """Quantise an encoder as the trainer does."""
    # A real weight is in RAM until it is quantised, so each gets a stand-in that takes no memory.
    for layer in encoder.modules():
        if type(layer) is nn.Linear:
            layer.weight = nn.Parameter(layer.weight.new_empty(()).expand(layer.weight.shape), requires_grad=False)
    move_quantised(encoder, qtype, META)
