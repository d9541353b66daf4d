"""A transformer's tensors, read from its safetensors files."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import safetensors
from torch import Tensor

from lorapod.core.errors import JobError
from lorapod.formats.diffusers_folder import needed_files, read_config
from lorapod.models import Model
from lorapod_trainer.runtime.devices import memory_error
from lorapod_trainer.runtime.reporter import one_line
from lorapod_trainer.runtime.single_file import SingleFile


class Weights(Protocol):
    """A source of a transformer's config and tensors."""

    config: Mapping[str, Any]

    def read(self, name: str, like: Tensor) -> Tensor:
        """Return a tensor with the shape and dtype of `like`, on any device. Several threads call this at once."""


class Shards:
    """The safetensors files in a diffusers folder."""

    def __init__(self, folder: Path) -> None:
        self.config: Mapping[str, Any] = read_config(folder)
        names = needed_files("transformer", (path.name for path in folder.iterdir()))
        indexes = [name for name in names if name.endswith(".index.json")]
        if indexes:
            index = json.loads((folder / indexes[0]).read_bytes())
            names = sorted(set(index["weight_map"].values()))
        self._paths = {
            key: folder / name
            for name in names
            if name.endswith(".safetensors")
            for key in safetensors.safe_open(folder / name, "pt").keys()  # noqa: SIM118
        }

    def read(self, name: str, like: Tensor) -> Tensor:
        if name not in self._paths:
            raise LookupError(f"{name} is missing")
        # The file is mapped for this tensor alone, so that its pages are released. The copy runs without the GIL.
        tensor = safetensors.safe_open(self._paths[name], "pt").get_tensor(name)
        if tensor.shape != like.shape:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, not {list(like.shape)}")
        return tensor.to(like.dtype, copy=True)


def open_weights(model: Model, path: Path) -> Weights:
    """Open a transformer's folder or single file."""
    return Shards(path) if path.is_dir() else SingleFile(model, path)


@contextlib.contextmanager
def naming_bad_weights(path: Path, model_class: type) -> Iterator[None]:
    """Turn an error while loading into a JobError that names the folder or file, unless memory ran out."""
    try:
        yield
    except Exception as error:
        if isinstance(error, JobError) or memory_error(error):
            raise
        cause = "some tensors are missing" if "meta tensor" in str(error) else one_line(error, 300)
        raise JobError(
            "weights", f"{path} cannot be loaded as a {model_class.__name__} ({cause}). Use other weights."
        ) from error
