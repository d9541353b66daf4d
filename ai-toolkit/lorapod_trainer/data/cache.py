"""Encoded latents and embeddings on disk, named by what they were made from."""

import dataclasses
import functools
import hashlib
import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch

from lorapod.core.files import atomic_write, files_identity, sha256
from lorapod.hardware.machine import Ranks
from lorapod_trainer.batch import Tensors
from lorapod_trainer.families import Family
from lorapod_trainer.views import Prompt, View

FORMAT = 4  # raise it when preprocessing or an entry's layout changes
Key = TypeVar("Key", View, Prompt)


class EncoderCache:
    def __init__(self, folder: Path, family: Family, qtype_te: str | None = None) -> None:
        self._folder = folder
        self._content = functools.cache(sha256)
        self._path = functools.cache(self._entry_path)
        common = [FORMAT, family.model.arch, str(family.dtype), family.device.type]
        self._vae = [*common, files_identity([family.paths["vae"]])]
        self._text = [*common, files_identity(family.paths[name] for name in family.text_components)]
        self._text += [qtype_te] if qtype_te else []

    def missing(self, keys: Iterable[Key], ranks: Ranks) -> list[Key]:
        """Of this process's share, those that have no whole entry, one for each distinct content."""
        distinct = list({self._path(key): key for key in keys}.items())
        return [key for path, key in distinct[ranks.local_rank :: ranks.local_size] if not _claim(path)]

    def put(self, key: View | Prompt, tensors: Tensors) -> None:
        # Cloned, as a slice would drag its whole batch along.
        own = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        atomic_write(self._path(key), safetensors.torch.save(own, {"crc32": _checksum(own)}))

    def get(self, key: View | Prompt) -> Tensors:
        return safetensors.torch.load_file(self._path(key))

    def latents(self, view: View) -> torch.Tensor:
        """(channels, frames, height, width). A mask has one channel and one frame."""
        return self.get(view)["latents"]

    def longest_text(self, prompts: Iterable[Prompt]) -> int:
        """Return the most tokens that any of the prompts has. Only the files' headers are read."""
        lengths = [0]
        for path in {self._path(prompt) for prompt in prompts}:
            with safetensors.safe_open(path, "pt") as file:
                lengths.append(file.get_slice("sequence").get_shape()[0])
        return max(lengths)

    def _entry_path(self, key: View | Prompt) -> Path:
        if isinstance(key, View):
            made_from = [self._vae, self._describe(key)]
        else:
            made_from = [self._text, key.text, [self._describe(view) for view in key.pictures]]
        return self._folder / f"{hashlib.sha256(json.dumps(made_from).encode()).hexdigest()}.safetensors"

    def _describe(self, view: View) -> dict[str, object]:
        return dataclasses.asdict(view) | {"path": self._content(view.path)}


def _checksum(tensors: Tensors) -> str:
    return " ".join(str(zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data)) for name in sorted(tensors))


def _claim(path: Path) -> bool:
    """Whether the entry is whole; it then counts as just used. A crash can leave a file of the right length
    whose data never reached the disk."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            whole = file.metadata()["crc32"] == _checksum({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        os.utime(path)
    except (OSError, safetensors.SafetensorError, KeyError, TypeError):
        return False
    return whole
