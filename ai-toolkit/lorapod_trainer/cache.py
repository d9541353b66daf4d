"""Encoded latents and embeddings on disk, named by what they were made from."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch

from lorapod.files import sha256, write_whole
from lorapod.weights.components import is_whole_safetensors
from lorapod_trainer.families import Family, Tensors
from lorapod_trainer.views import Prompt, View

FORMAT = 1  # raise it when preprocessing or an entry's layout changes
Key = TypeVar("Key", View, Prompt)


class EncoderCache:
    def __init__(self, folder: Path, family: Family) -> None:
        self._folder = folder
        self._content = functools.cache(sha256)
        self._path = functools.cache(self._entry_path)
        common = [FORMAT, family.model.arch, str(family.dtype)]
        self._vae = [*common, _identity([family.paths["vae"]])]
        self._text = [*common, _identity(family.paths[name] for name in family.text_components)]

    def missing(self, keys: Iterable[Key]) -> list[Key]:
        """Those that have no whole entry, one for each distinct content."""
        return [key for path, key in {self._path(key): key for key in keys}.items() if not is_whole_safetensors(path)]

    def put(self, key: View | Prompt, tensors: Tensors) -> None:
        # Cloned, as a slice would drag its whole batch along.
        own = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        write_whole(self._path(key), safetensors.torch.save(own))

    def get(self, key: View | Prompt) -> Tensors:
        return safetensors.torch.load_file(self._path(key))

    def latents(self, view: View) -> torch.Tensor:
        """(channels, frames, height, width)"""
        return self.get(view)["latents"]

    def _entry_path(self, key: View | Prompt) -> Path:
        if isinstance(key, View):
            made_from = [self._vae, self._describe(key)]
        else:
            made_from = [self._text, key.text, [self._describe(view) for view in key.pictures]]
        return self._folder / f"{hashlib.sha256(json.dumps(made_from).encode()).hexdigest()}.safetensors"

    def _describe(self, view: View) -> dict[str, object]:
        return dataclasses.asdict(view) | {"path": self._content(view.path)}


def _identity(folders: Iterable[Path]) -> list[object]:
    """Stands in for hashing an encoder's gigabytes: other weights are other files, or files since changed."""
    files = sorted(path.resolve() for folder in folders for path in folder.iterdir() if path.is_file())
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
