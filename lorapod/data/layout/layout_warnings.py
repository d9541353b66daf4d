"""Warnings about what a dataset's layout has decided."""

import math
from collections.abc import Iterator, Sequence

from lorapod.data.dataset_warnings import name_some
from lorapod.data.items import Item
from lorapod.models import Model

_ASPECT_TOLERANCE = 0.02


def layout_warnings(model: Model, items: Sequence[Item], *, match_target: bool) -> Iterator[str]:
    """Yield the warnings. `match_target` is the job's `match_target_res`."""
    captions = sorted({f'"{item.folder_caption}"' for item in items if item.folder_caption})
    if captions:
        yield f"An image that has no other caption is trained on its folder's name: {name_some(captions)}."
    # Of several control images, some are references, which may have any shape.
    misaligned = [_shapes(item) for item in items if len(item.controls) == 1 and _differs_in_shape(item)]
    if misaligned and model.has_aligned_controls:
        yield (
            f"{model.key} needs both images of a pair to line up, but these differ in shape: {name_some(misaligned)}. "
            "Crop both to the same area."
        )
    elif misaligned and match_target:
        yield (
            f"{model.key} lines a control image up with its target, but these differ in shape: "
            f"{name_some(misaligned)}. Crop both to the same area, unless the control image is only a reference."
        )


def _differs_in_shape(item: Item) -> bool:
    width, height = item.size
    control_width, control_height = item.controls[0].size
    return abs(math.log(control_width * height / (control_height * width))) > _ASPECT_TOLERANCE


def _shapes(item: Item) -> str:
    control = item.controls[0]
    return f"{control.name} ({control.size[0]}x{control.size[1]}) and {item.name} ({item.size[0]}x{item.size[1]})"
