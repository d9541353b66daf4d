"""How to recognise a family's transformer in a single file, and to read its sizes from its tensors' shapes."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


class MissingTensorError(Exception):
    """A tensor that the transformer needs is not in the file. The text is its name."""


@dataclass(frozen=True)
class Shapes:
    """A transformer's tensors. A method that takes two names takes the native one first, and then diffusers'."""

    by_name: Mapping[str, tuple[int, ...]]

    def has(self, *names: str) -> bool:
        return any(name in self.by_name for name in names)

    def of(self, *names: str) -> tuple[int, ...]:
        for name in names:
            if name in self.by_name:
                return self.by_name[name]
        raise MissingTensorError(names[0])

    def depth(self, *block_lists: str) -> int:
        """Count the blocks of a list. Raise if it has none, or if one holds fewer values than another."""
        pattern = re.compile(rf"(?P<list>{'|'.join(map(re.escape, block_lists))})\.(?P<index>\d{{1,4}})\.")
        sizes: dict[int, int] = {}
        name_of_list = block_lists[0]
        for name, shape in self.by_name.items():
            match = pattern.match(name)
            if match:
                name_of_list = match["list"]
                sizes[int(match["index"])] = sizes.get(int(match["index"]), 0) + math.prod(shape)
        for index in range(max(sizes, default=0) + 1):
            if sizes.get(index, 0) < max(sizes.values(), default=1):
                raise MissingTensorError(f"tensors of {name_of_list}.{index}")
        return len(sizes)


@dataclass(frozen=True, kw_only=True)
class FileLayout:
    """A family's transformer in a single file. Native names are those of the makers' code and of ComfyUI."""

    native_key: str | None  # a tensor that only this family has; None if its native names are diffusers'
    diffusers_key: str
    last_layers: tuple[str, ...]  # by diffusers' names; a ControlNet or the first shard of a model lacks them
    sizes: Callable[[Shapes], dict[str, Any]]  # the values of the transformer's config that its tensors show
    switches: tuple[str, ...]  # the true-or-false keys among those, in which a file must equal the stock model
    other_models: Mapping[str, str]  # the titles of related models, by a module that only they have
    fused: Mapping[str, tuple[str, ...]]  # layers that ComfyUI fuses and diffusers' converter does not split
