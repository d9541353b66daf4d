"""Choosing the items that validation holds out. Those that look alike stay on one side."""

import random
from collections.abc import Sequence
from dataclasses import replace

from lorapod.config.schema import ValidationConfig
from lorapod.core.errors import JobError
from lorapod.core.units import format_count
from lorapod.data.items import ScannedDataset
from lorapod.data.similar import SimilarGroups

_DEFAULT_SHARE = 0.15
_DEFAULT_MAX_ITEMS = 12


def with_holdout(datasets: list[ScannedDataset], validation: ValidationConfig) -> list[ScannedDataset]:
    """Mark the held-out items. The choice follows from the pictures alone, so jobs with other seeds can be compared."""
    items = [(dataset, item) for dataset in datasets for item in dataset.items]
    eligible = {index for index, (dataset, _) in enumerate(items) if not dataset.settings.is_reg}
    wanted = holdout_count(validation.holdout, len(eligible))
    if 2 * wanted > len(eligible):
        other_fix = ", lower validation.holdout," if wanted > 1 else ""
        raise JobError(
            "dataset",
            f"validation would hold out {wanted} of {format_count(len(eligible), 'item')}, "
            f"but can hold out at most half. Add more items{other_fix} or turn validation off.",
        )
    # Pairs with the same control belong together, unless that leaves no way to split them.
    hashes = [dataset.thumbnail_hashes[item.name] for dataset, item in items]
    without_controls = [own[:1] if item.controls else own for own, (_, item) in zip(hashes, items, strict=True)]
    held_out = _choose_groups(hashes, eligible, wanted) or _choose_groups(without_controls, eligible, wanted)
    if not held_out:
        raise JobError(
            "dataset",
            "validation finds nothing to hold out, because all items look nearly the same or come from one scene. Add "
            "items that look different, or turn validation off.",
        )
    flags = (index in held_out for index in range(len(items)))
    return [
        replace(dataset, items=[replace(item, held_out=next(flags)) for item in dataset.items]) for dataset in datasets
    ]


def holdout_count(holdout: float | None, items: int) -> int:
    """Return how many items to hold out. `holdout` is a count, a share below 1, or None for the default."""
    if holdout is None:
        return max(1, min(round(_DEFAULT_SHARE * items), _DEFAULT_MAX_ITEMS))
    if holdout >= 1:
        return int(holdout)
    return max(1, min(round(holdout * items), items // 2))


def _choose_groups(hashes: Sequence[Sequence[bytes]], eligible: set[int], wanted: int) -> set[int]:
    """Return the items of as many whole groups as fit into `wanted`. If none fits, take the smallest."""
    groups = SimilarGroups(hashes)
    chosen: set[int] = set()
    room = wanted
    too_large: list[set[int]] = []
    for index in random.Random("holdout").sample(sorted(eligible), len(eligible)):
        if groups.is_taken(index):
            continue
        # Once something is chosen, a group that cannot fit is of no use, and the rest of it need not be found.
        if chosen and len(groups.some_of_group(index) & eligible) > room:
            continue
        group = groups.take(index)
        size = len(group & eligible)
        if size <= room:
            chosen |= group
            room -= size
        elif 2 * size <= len(eligible):
            too_large.append(group)
        if not room:
            break
    return chosen or min(too_large, key=len, default=set())
