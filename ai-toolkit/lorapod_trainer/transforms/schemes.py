"""Quantisation schemes: packing a weight into fewer bits, and unpacking it.

A packed weight is a tuple of tensors, of which the first holds the codes. Codes are stored as int8 whatever they
mean, because T5 casts its activations to its weight's type unless that is int8.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lorapod.core.qtypes import EIGHT_BIT, GROUP_SIZE

Packed = tuple[Tensor, ...]


class Scheme(Protocol):
    def pack(self, weight: Tensor) -> Packed: ...

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor: ...


@dataclass(frozen=True)
class RowScaled:
    """Codes in int8 or float8 e4m3. Each row is scaled so that its largest magnitude is the type's limit."""

    code_type: torch.dtype

    def pack(self, weight: Tensor) -> Packed:
        limit = 127 if self.code_type == torch.int8 else 448
        scales = (weight.abs().amax(1, keepdim=True) / limit).clamp(min=2**-100)
        codes = (weight / scales.float()).clamp_(-limit, limit)
        if self.code_type == torch.int8:
            codes = codes.round_()
        return codes.to(self.code_type).view(torch.int8), scales

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        codes, scales = packed
        if self.code_type == torch.int8:
            return codes * scales
        return codes.view(self.code_type).to(dtype).mul_(scales)

    def multiply(self, rows: Tensor, codes: Tensor) -> Tensor:
        """Compute `rows @ codes.T` as a true 8-bit product, for which the rows are quantised too."""
        left, scales = self.pack(rows)
        if self.code_type == torch.int8:
            return (torch._int_mm(left, codes.t()) * scales.float()).to(rows.dtype)
        one = scales.new_ones((), dtype=torch.float32)
        left = left.view(self.code_type)
        right = codes.view(self.code_type).t()
        return torch._scaled_mm(left, right, one, one, out_dtype=rows.dtype) * scales


@dataclass(frozen=True)
class Unsigned:
    """The uintN format of torchao 0.10, which later versions lack.

    Recovery adapters offset its exact rounding, so every operation must be in bf16, and in this order. The codes' bits
    are split into planes of 4, 2 and 1 bits, each of which fills whole bytes.
    """

    bits: int

    def pack(self, weight: Tensor) -> Packed:
        groups = weight.bfloat16().unflatten(1, (-1, GROUP_SIZE))
        max_code = 2**self.bits - 1
        low = groups.amin(2, keepdim=True).clamp(max=0)
        high = groups.amax(2, keepdim=True).clamp(min=0)
        # The divisor is a tensor, because CUDA would multiply by a Python number's reciprocal.
        scales = ((high - low) / torch.full_like(low, max_code)).clamp(min=2**-23)
        zeros = (-(low / scales).round()).clamp(0, max_code)
        codes = ((groups * (1 / scales)).round() + zeros).clamp(0, max_code).to(torch.uint8)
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
        """Return each plane's width in bits, and the lowest bit of the code that it holds."""
        return [(width, self.bits % width) for width in (1, 2, 4) if self.bits & width]

    @staticmethod
    def _shifts(width: int, like: Tensor) -> Tensor:
        return torch.arange(0, 8, width, dtype=torch.int8, device=like.device)[:, None]


@dataclass(frozen=True)
class NormalFloat:
    """bitsandbytes' NF4."""

    def pack(self, weight: Tensor) -> Packed:
        from bitsandbytes.functional import quantize_4bit

        codes, state = quantize_4bit(weight, blocksize=GROUP_SIZE, quant_type="nf4")
        return codes.view(torch.int8).view(len(weight), -1), state.absmax

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        codes, scales = packed
        shape = (codes.shape[0], 2 * codes.shape[1])
        return torch.ops.bitsandbytes.dequantize_4bit(
            codes.view(torch.uint8).view(-1, 1), scales, GROUP_SIZE, "nf4", shape, dtype
        ).view(shape)


def scheme_of(qtype: str) -> Scheme:
    if qtype in EIGHT_BIT:
        return RowScaled(torch.int8 if "int" in qtype else torch.float8_e4m3fn)
    if qtype == "nf4":
        return NormalFloat()
    return Unsigned(bits=int(qtype[-1]))
