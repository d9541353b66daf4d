"""A transformer's tensors, read one by one from a single file under diffusers' names.

diffusers' converters want a whole model in memory. But they only rename tensors, and cut and join them along their
rows. So they are run on small stand-ins, whose values show which rows of which stored tensor end up where.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor

from lorapod.formats.model_file import ModelFile
from lorapod.models import Model
from lorapod.weights.single_file import read_local_file

# Each value of a stand-in stands for this share of a tensor's rows. FLUX.1's converter splits exactly this many, so it
# then works at any width. The number also divides by the 2, 3 and 6 of the other cuts.
_SHARES = 7 * 3072
_NORM_WEIGHT = re.compile(r"(\.(?:query|key)_norm)\.weight$")  # ComfyUI saves these so, and the makers as ".scale"


@dataclass(frozen=True)
class _Rows:
    """The rows of a stored tensor from one share up to another."""

    name: str
    start: int = 0
    stop: int = _SHARES


class SingleFile:
    """A safetensors file with native or diffusers' names, in any float format."""

    def __init__(self, model: Model, path: Path) -> None:
        self._path = path
        self._file = read_local_file(model, path)
        self.config: Mapping[str, Any] = self._file.config(model)
        if self._file.is_native:
            self._rows = _converted_rows(self._file)
        else:
            self._rows = {name: [_Rows(name)] for name in self._file.weights}

    def read(self, name: str, like: Tensor) -> Tensor:
        if name not in self._rows:
            raise LookupError(f"{name} is missing")
        # The file is mapped for this tensor alone, so that its pages are released.
        stored = safetensors.safe_open(self._path, "pt")
        parts = [self._read_rows(stored, rows, like.dtype) for rows in self._rows[name]]
        tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        is_flattened = tensor.ndim == 1 and tensor.numel() == like.numel()  # as Krea 2's modulation tables are
        if tensor.shape != like.shape and not is_flattened:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, not {list(like.shape)}")
        return tensor.reshape(like.shape)

    def _read_rows(self, stored: Any, rows: _Rows, dtype: torch.dtype) -> Tensor:
        whole = stored.get_tensor(self._file.prefix + rows.name)
        selected = slice(len(whole) * rows.start // _SHARES, len(whole) * rows.stop // _SHARES)
        tensor = whole[selected].to(dtype, copy=True)
        scale_key = self._file.scale_key(rows.name)
        if scale_key:  # It is cast before it multiplies, as in ComfyUI, so the weights have the same bits as there.
            row_scales = stored.get_tensor(scale_key).to(dtype).reshape(-1).expand(len(whole))[selected]
            tensor *= row_scales.reshape(-1, *[1] * (tensor.ndim - 1))
        return tensor


def _converted_rows(file: ModelFile) -> dict[str, list[_Rows]]:
    """Return the rows that make up each tensor, by diffusers' name."""
    stand_ins: dict[str, Tensor] = {}
    for index, name in enumerate(file.weights):
        shares = torch.arange(index * _SHARES, (index + 1) * _SHARES, dtype=torch.int32)
        names = _makers_names(file, name)
        stand_ins |= dict(zip(names, shares.chunk(len(names)), strict=True))
    convert = SINGLE_FILE_LOADABLE_CLASSES[file.spec.transformer_class]["checkpoint_mapping_fn"]
    return {name: _rows_in(shares.flatten(), file.weights) for name, shares in convert(checkpoint=stand_ins).items()}


def _makers_names(file: ModelFile, name: str) -> list[str]:
    """Return the names under which diffusers' converter expects a stored tensor, or its equal parts."""
    for fused, layers in file.spec.file_layout.fused.items():
        if f".{fused}." in name:
            return [name.replace(f".{fused}.", f".{layer}.") for layer in layers]
    return [_NORM_WEIGHT.sub(r"\1.scale", name)]


def _rows_in(shares: Tensor, names: tuple[str, ...]) -> list[_Rows]:
    """Describe a converted stand-in as runs of consecutive shares."""
    starts_run = (shares.diff() != 1) | (shares[1:] % _SHARES == 0)
    rows = []
    for run in shares.tensor_split(starts_run.nonzero().flatten() + 1):
        index, start = divmod(int(run[0]), _SHARES)
        rows.append(_Rows(names[index], start, start + len(run)))
    return rows
