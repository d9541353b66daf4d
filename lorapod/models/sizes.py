"""The sizes at which pictures and their controls are trained."""

import itertools
import math

from lorapod.models.spec import Model, Size

__all__ = ["Size", "bucket_size", "control_sizes"]


def bucket_size(size: Size, resolution: int, multiple: int) -> Size:
    """Keep the aspect, aim for an area of resolution squared, and do not enlarge a small picture."""
    width, height = size
    max_area = resolution**2
    area = min(width * height, max_area)
    scale = math.sqrt(area / (width * height))
    max_side = max(multiple, max_area // multiple**2 * multiple)  # only an extremely narrow picture reaches it

    def roundings(side: float) -> set[int]:
        counts = (math.floor(side / multiple), math.ceil(side / multiple))
        return {min(max_side, max(1, count) * multiple) for count in counts}

    def badness(candidate: Size) -> tuple[bool, int, Size]:
        candidate_area = math.prod(candidate)
        return candidate_area > max_area, abs(candidate_area - area), candidate

    return min(itertools.product(roundings(width * scale), roundings(height * scale)), key=badness)


def control_sizes(model: Model, control: Size, target: Size, match_target: bool) -> tuple[Size, Size]:
    """Return a control picture's size for the VAE and for the text encoder. The second is (0, 0) if that sees none.

    With `match_target`, a control that keeps its own aspect is scaled to the target's area.
    """
    spec = model.controls
    if spec is None:
        raise ValueError(f"{model.key} takes no control images")
    if spec.vae_area is None:
        for_vae = target
    else:
        area = math.prod(target) if match_target else spec.vae_area
        for_vae = _scaled_to_area(control, area, spec.side_multiple)
    if spec.vision is None:
        return for_vae, (0, 0)
    if spec.vision.area is None:
        return for_vae, for_vae
    return for_vae, _scaled_to_area(control, spec.vision.area, spec.side_multiple)


def _scaled_to_area(size: Size, area: int, multiple: int) -> Size:
    aspect = size[0] / size[1]
    width = math.sqrt(area * aspect)
    height = width / aspect
    return max(1, round(width / multiple)) * multiple, max(1, round(height / multiple)) * multiple
