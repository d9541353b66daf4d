"""Weights in fewer bits, and back.

A packed weight is a tuple of tensors, whose first holds the codes. Codes are stored as int8 whatever they
mean, since T5 casts its activations to its weight's type unless that is int8.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lorapod.core.qtypes import EIGHT_BIT, GROUP

Packed = tuple[Tensor, ...]


class Scheme(Protocol):
    def pack(self, weight: Tensor) -> Packed: ...

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor: ...


@dataclass(frozen=True)
class RowScaled:
    """int8 or e4m3, with each row's largest magnitude at the type's limit."""

    code_type: torch.dtype

    def pack(self, weight: Tensor) -> Packed:
        limit = 127 if self.code_type == torch.int8 else 448
        scales = (weight.abs().amax(1, keepdim=True) / limit).clamp(min=2**-100)
        codes = (weight / scales.float()).clamp_(-limit, limit)
        return (codes.round_() if self.code_type == torch.int8 else codes).to(self.code_type).view(torch.int8), scales

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        codes, scales = packed
        return codes * scales if self.code_type == torch.int8 else codes.view(self.code_type).to(dtype).mul_(scales)

    def multiply(self, rows: Tensor, codes: Tensor) -> Tensor:
        """rows codes^T as a true 8-bit product, for which the rows are quantised too."""
        left, scales = self.pack(rows)
        if self.code_type == torch.int8:
            return (torch._int_mm(left, codes.t()) * scales.float()).to(rows.dtype)
        one = scales.new_ones((), dtype=torch.float32)
        left, right = left.view(self.code_type), codes.view(self.code_type).t()
        return torch._scaled_mm(left, right, one, one, out_dtype=rows.dtype) * scales


@dataclass(frozen=True)
class Unsigned:
    """torchao 0.10's uintN, which later versions lack. Recovery adapters offset its exact rounding, so every
    operation is in bf16, and in this order.

    The codes' bits are split into planes of 4, 2 and 1, each of which fills whole bytes.
    """

    bits: int

    def pack(self, weight: Tensor) -> Packed:
        groups, most = weight.bfloat16().unflatten(1, (-1, GROUP)), 2**self.bits - 1
        low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
        # By a tensor: CUDA divides by a Python number through its reciprocal.
        scales = ((high - low) / torch.full_like(low, most)).clamp(min=2**-23)
        zeros = (-(low / scales).round()).clamp(0, most)
        codes = ((groups * (1 / scales)).round() + zeros).clamp(0, most).to(torch.uint8)
        planes = []
        for width, offset in self._planes():
            fields = ((codes >> offset) & (2**width - 1)).unflatten(2, (8 // width, -1))
            planes.append((fields << self._shifts(width, codes).view(torch.uint8)).sum(2, dtype=torch.uint8))
        return torch.cat(planes, 2).view(torch.int8), scales, zeros.to(torch.int8)

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        planes, scales, zeros = packed  # (rows, groups, 8 * bits), and twice (rows, groups, 1)
        codes = -zeros
        for width, offset in self._planes():
            plane = planes[:, :, None, 8 * offset : 8 * (offset + width)]
            codes = codes + (((plane >> self._shifts(width, planes)) & (2**width - 1)) << offset).flatten(2)
        return (codes * scales).flatten(1).to(dtype)

    def _planes(self) -> list[tuple[int, int]]:
        """The width of each, and the lowest bit that it holds."""
        return [(width, self.bits % width) for width in (1, 2, 4) if self.bits & width]

    @staticmethod
    def _shifts(width: int, like: Tensor) -> Tensor:
        return torch.arange(0, 8, width, dtype=torch.int8, device=like.device)[:, None]


@dataclass(frozen=True)
class NormalFloat:
    """bitsandbytes' NF4."""

    def pack(self, weight: Tensor) -> Packed:
        from bitsandbytes.functional import quantize_4bit

        codes, state = quantize_4bit(weight, blocksize=GROUP, quant_type="nf4")
        return codes.view(torch.int8).view(len(weight), -1), state.absmax

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        codes, scales = packed
        shape = (codes.shape[0], 2 * codes.shape[1])
        return torch.ops.bitsandbytes.dequantize_4bit(
            codes.view(torch.uint8).view(-1, 1), scales, GROUP, "nf4", shape, dtype
        ).view(shape)


def scheme_of(qtype: str) -> Scheme:
    if qtype in EIGHT_BIT:
        return RowScaled(torch.int8 if "int" in qtype else torch.float8_e4m3fn)
    return NormalFloat() if qtype == "nf4" else Unsigned(int(qtype[-1]))
