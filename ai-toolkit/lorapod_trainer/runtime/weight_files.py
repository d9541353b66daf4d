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
from lorapod_trainer.runtime.devices import memory_error


class Weights(Protocol):
    config: Mapping[str, Any]

    def read(self, name: str, like: Tensor) -> Tensor:
        """With the shape and dtype of `like`, on any device. Several threads call it at once."""


class Shards:
    def __init__(self, folder: Path) -> None:
        self.config: Mapping[str, Any] = read_config(folder)
        names = needed_files("transformer", (path.name for path in folder.iterdir()))
        if indexes := [name for name in names if name.endswith(".index.json")]:
            names = sorted(set(json.loads((folder / indexes[0]).read_bytes())["weight_map"].values()))
        self._paths = {
            key: folder / name
            for name in names
            if name.endswith(".safetensors")
            for key in safetensors.safe_open(folder / name, "pt").keys()  # noqa: SIM118
        }

    def read(self, name: str, like: Tensor) -> Tensor:
        if name not in self._paths:
            raise LookupError(f"it lacks {name}")
        # Mapped for this tensor alone, so that its pages are let go. The copy runs without Python's lock.
        tensor = safetensors.safe_open(self._paths[name], "pt").get_tensor(name)
        if tensor.shape != like.shape:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, not {list(like.shape)}")
        return tensor.to(like.dtype, copy=True)


@contextlib.contextmanager
def naming_bad_weights(folder: Path, model_class: type) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, JobError) or memory_error(error):
            raise
        cause = "some tensors are missing" if "meta tensor" in str(error) else " ".join(str(error).split())[:300]
        raise JobError(
            "weights", f"{folder} does not load as a {model_class.__name__} ({cause}): use other weights."
        ) from error
