"""Linear layers whose frozen weight is held in fewer bits, and unpacked only for the moment of its use."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorapod.core.qtypes import can_quantise
from lorapod_trainer.layers.linear import FrozenLinear
from lorapod_trainer.transforms.schemes import Packed, RowScaled, Scheme, scheme_of

_ALIGNMENT = 16  # an 8-bit product needs widths that are multiples of this, and more rows than this


class QuantisedLinear(FrozenLinear):
    """A frozen layer with a packed weight. With `true_product` it multiplies in 8 bits, where its shape allows."""

    is_quantised = True

    def __init__(self, layer: nn.Linear, scheme: Scheme, *, true_product: bool) -> None:
        super().__init__(layer)
        codes, *scales = scheme.pack(layer.weight.detach())
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.ParameterList(nn.Parameter(tensor, requires_grad=False) for tensor in scales)
        self.scheme = scheme
        aligned = self.in_features % _ALIGNMENT == self.out_features % _ALIGNMENT == 0
        self.true_product = true_product and aligned and isinstance(scheme, RowScaled)

    @property
    def packed(self) -> Packed:
        # The compiler of torch 2.11 cannot unpack a ParameterList itself.
        return (self.weight, *self.scales.parameters())

    def pack(self, weight: Tensor) -> Packed:
        return self.scheme.pack(weight)

    def own_product(self, rows: Tensor) -> Tensor:
        if self.true_product and rows.shape[0] > _ALIGNMENT:
            assert isinstance(self.scheme, RowScaled)
            return eight_bit_product(rows, self.bias, self.scheme.code_type, *self.packed)
        if torch.compiler.is_compiling():  # the compiler would merge the two unpackings, and keep the result
            return F.linear(
                rows, checkpoint(self.scheme.unpack, self.packed, rows.dtype, use_reentrant=False), self.bias
            )
        return _UnpackedProduct.apply(rows, self.bias, self.scheme, *self.packed)


class _UnpackedProduct(torch.autograd.Function):
    """A product whose backward pass unpacks the weight again. Autograd would keep the unpacked copy."""

    @staticmethod
    def forward(context: Any, rows: Tensor, bias: Tensor | None, scheme: Scheme, *packed: Tensor) -> Tensor:
        context.scheme = scheme
        context.save_for_backward(*packed)
        return F.linear(rows, scheme.unpack(packed, rows.dtype), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        packed = context.saved_tensors
        return gradient @ context.scheme.unpack(packed, gradient.dtype), None, None, *[None] * len(packed)


def eight_bit_product(rows: Tensor, bias: Tensor | None, code_type: torch.dtype, *packed: Tensor) -> Tensor:
    """Multiply in 8 bits, in the forward pass and in the backward pass."""
    return _TrueProduct.apply(rows, bias, RowScaled(code_type), *packed)


class _TrueProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, bias: Tensor | None, scheme: RowScaled, codes: Tensor, scales: Tensor
    ) -> Tensor:
        context.scheme = scheme
        context.save_for_backward(codes, scales)
        output = scheme.multiply(rows, codes)
        return output * scales.t() if bias is None else torch.addcmul(bias, output, scales.t())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = context.saved_tensors
        scaled = (gradient * scales.t()).contiguous()
        return context.scheme.multiply(scaled, codes.t().contiguous()), None, None, None, None


def quantised(layer: nn.Linear, qtype: str | None, *, true_product: bool = False) -> FrozenLinear:
    """Return the layer frozen and quantised. It is only frozen if there is no `qtype`, or its width does not suit."""
    if qtype is None or not can_quantise(qtype, layer.in_features):
        return FrozenLinear(layer)
    return QuantisedLinear(layer, scheme_of(qtype), true_product=true_product)


def move_quantised(model: nn.Module, qtype: str, device: torch.device) -> None:
    """Quantise a model while moving it to the device, which never holds more than one unquantised layer."""
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        layer: Any = model.get_submodule(name)
        layer.weight = nn.Parameter(layer.weight.to(device), requires_grad=False)
        model.set_submodule(name, quantised(layer, qtype))
    model.to(device)
