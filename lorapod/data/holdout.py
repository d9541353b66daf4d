"""Choosing the items that validation holds out. Those that look alike stay on one side."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lorapod.config.schema import ValidationConfig
from lorapod.core.errors import JobError
from lorapod.data.items import ScannedDataset

_USUAL_SHARE, _USUAL_MOST = 0.15, 12
# Of 255, between two likenesses that have each had their mean taken off: on average, and in any one value.
_MEAN_SLACK, _MOST_SLACK = 10, 64


def with_holdout(datasets: list[ScannedDataset], validation: ValidationConfig) -> list[ScannedDataset]:
    """The choice follows from the pictures and their order alone, so that jobs with other seeds can be compared."""
    items = [(dataset, item) for dataset in datasets for item in dataset.items]
    own = {number for number, (dataset, _) in enumerate(items) if not dataset.settings.is_reg}
    wanted = _count(validation.holdout, len(own))
    if 2 * wanted > len(own):
        raise JobError(
            "dataset",
            f"validation would hold out {wanted} of {len(own)} item(s), and may take at most half: add more, "
            f"{'lower validation.holdout, ' if wanted > 1 else ''}or remove validation.",
        )
    looks = [dataset.likenesses[item.name] for dataset, item in items]
    # Pairs with the same 'before' belong together, unless that leaves no way to split them.
    targets = [each[:1] if item.controls else each for each, (_, item) in zip(looks, items, strict=True)]
    if not (held := _choose(looks, own, wanted) or _choose(targets, own, wanted)):
        raise JobError(
            "dataset",
            "validation finds nothing to hold out, as the items all look nearly the same: add some that differ, or "
            "remove validation.",
        )
    flags = (number in held for number in range(len(items)))
    return [replace(each, items=[replace(item, held_out=next(flags)) for item in each.items]) for each in datasets]


def _count(holdout: float | None, items: int) -> int:
    if holdout is None:
        return max(1, min(round(_USUAL_SHARE * items), _USUAL_MOST))
    return int(holdout) if holdout >= 1 else max(1, min(round(holdout * items), items // 2))


def _choose(looks: Sequence[Sequence[bytes]], own: set[int], wanted: int) -> set[int]:
    """Whole groups, as many as fit into `wanted`; if none does, the smallest."""
    groups, held = _Groups(looks), set[int]()
    too_large: list[set[int]] = []
    for number in random.Random("holdout").sample(sorted(own), len(own)):
        if group := groups.take(number):
            if len((held | group) & own) <= wanted:
                held |= group
            elif 2 * len(group & own) <= len(own):
                too_large.append(group)
        if len(held & own) == wanted:
            break
    return held or min(too_large, key=len, default=set())


class _Groups:
    """Items are of one group if a chain of near-duplicates joins them, mirrored ones too."""

    def __init__(self, looks: Sequence[Sequence[bytes]]) -> None:
        self._owners = np.repeat(np.arange(len(looks)), [len(each) for each in looks])
        cells = np.frombuffer(b"".join(look for each in looks for look in each), np.uint8).reshape(-1, 8, 8, 3)
        self._cells = cells.astype(np.int16) - cells.mean(axis=(1, 2, 3), keepdims=True).round().astype(np.int16)
        self._free = np.ones(len(looks), bool)

    def take(self, first: int) -> set[int]:
        """Empty if it has been taken."""
        waiting = [first] if self._free[first] else []
        self._free[first] = False
        for number in waiting:
            for look in self._cells[self._owners == number]:
                for view in (look, look[:, ::-1]):
                    rest = self._free[self._owners]
                    gaps = np.abs(self._cells[rest] - view).reshape(-1, view.size)
                    is_near = (gaps.mean(axis=1) <= _MEAN_SLACK) & (gaps.max(axis=1) <= _MOST_SLACK)
                    near = np.unique(self._owners[rest][is_near])
                    self._free[near] = False
                    waiting += near.tolist()
        return set(waiting)
