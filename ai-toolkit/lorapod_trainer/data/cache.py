"""Latents and text embeddings on disk. An entry's name is a hash of everything that it was made from."""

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

from lorapod.core.files import atomic_write, file_signatures, sha256
from lorapod.data.views import Prompt, View
from lorapod.hardware.machine import Ranks
from lorapod.process import liveness
from lorapod_trainer.batch import Tensors
from lorapod_trainer.families import Family

FORMAT = 5  # raise it when preprocessing or an entry's layout changes
Key = TypeVar("Key", View, Prompt)


class EncoderCache:
    def __init__(self, folder: Path, family: Family, qtype_te: str | None = None) -> None:
        self._folder = folder
        self._file_hash = functools.cache(sha256)
        self._path = functools.cache(self._entry_path)
        common = [FORMAT, family.model.arch, str(family.dtype), family.device.type]
        self._vae_identity = [*common, file_signatures([family.paths["vae"]])]
        self._text_identity = [*common, file_signatures(family.paths[name] for name in family.text_components)]
        if qtype_te:
            self._text_identity.append(qtype_te)

    def missing(self, keys: Iterable[Key], ranks: Ranks) -> list[Key]:
        """Return the keys in this process's share that have no intact entry. Keys with equal content count once."""
        distinct = list({self._path(key): key for key in keys}.items())
        share = distinct[ranks.local_rank :: ranks.local_size]
        return [key for path, key in share if not _check_and_touch(path)]

    def put(self, key: View | Prompt, tensors: Tensors) -> None:
        # The tensors are cloned, because a slice shares the memory of its whole batch.
        copies = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        atomic_write(self._path(key), safetensors.torch.save(copies, {"crc32": _checksum(copies)}))
        liveness.report_work()

    def get(self, key: View | Prompt) -> Tensors:
        return safetensors.torch.load_file(self._path(key))

    def latents(self, view: View) -> torch.Tensor:
        """Return a view's latents: (channels, frames, height, width). A mask has one channel and one frame."""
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
            made_from = [self._vae_identity, self._describe(key)]
        else:
            made_from = [self._text_identity, key.text, [self._describe(view) for view in key.pictures]]
        return self._folder / f"{hashlib.sha256(json.dumps(made_from).encode()).hexdigest()}.safetensors"

    def _describe(self, view: View) -> dict[str, object]:
        return dataclasses.asdict(view) | {"path": self._file_hash(view.path)}


def _checksum(tensors: Tensors) -> str:
    contents = (tensors[name].flatten().view(torch.uint8).numpy().data for name in sorted(tensors))
    return " ".join(str(zlib.crc32(content)) for content in contents)


def _check_and_touch(path: Path) -> bool:
    """Return whether an entry is intact, and mark it as just used.

    The checksum is needed because a crash can leave a file of the right length whose data never reached the disk.
    """
    liveness.report_work()
    try:
        with safetensors.safe_open(path, "pt") as file:
            stored_checksum = file.metadata()["crc32"]
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            is_intact = stored_checksum == _checksum(tensors)
        os.utime(path)
    except (OSError, safetensors.SafetensorError, KeyError, TypeError):
        return False
    return is_intact
