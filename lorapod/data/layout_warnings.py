"""Warnings about what a dataset's layout has decided."""

import math
from collections.abc import Iterator, Sequence

from lorapod.data.dataset_warnings import name_some
from lorapod.data.items import Item
from lorapod.models import Model

_ASPECT_TOLERANCE = 0.02


def layout_warnings(model: Model, items: Sequence[Item], *, has_mask_files: bool) -> Iterator[str]:
    """Yield the warnings. `has_mask_files` tells whether masks were found beside the images."""
    captions = sorted({f'"{item.folder_caption}"' for item in items if item.folder_caption})
    if captions:
        yield f"An image that has no other caption is trained on its folder's name: {name_some(captions)}."
    unmasked = [item.name for item in items if not item.mask]
    if has_mask_files and unmasked:
        yield f"Images without a mask are learned in full: {name_some(unmasked)}."
    needs_alignment = model.controls is not None and model.controls.vae_area is None
    misaligned = [_shapes(item) for item in items if needs_alignment and _differs_in_shape(item)]
    if misaligned:
        yield (
            f"{model.key} needs both images of a pair to line up, but these differ in shape: {name_some(misaligned)}. "
            "Crop both to the same area."
        )


def _differs_in_shape(item: Item) -> bool:
    width, height = item.size
    ratios = (control.size[0] * height / (control.size[1] * width) for control in item.controls)
    return any(abs(math.log(ratio)) > _ASPECT_TOLERANCE for ratio in ratios)


def _shapes(item: Item) -> str:
    control = item.controls[0]
    return f"{control.name} ({control.size[0]}x{control.size[1]}) and {item.name} ({item.size[0]}x{item.size[1]})"
