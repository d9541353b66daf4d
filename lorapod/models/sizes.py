"""The sizes at which pictures and their controls are trained."""

import itertools
import math

from lorapod.models.spec import Canvas, ControlSpec, Model, Size

__all__ = ["Size", "bucket_size", "capped_size", "control_sizes", "is_aligned"]

_SHRINKING_STEP = 0.995
_MAX_ALIGNED_STRETCH = 1.15  # the most that rounding a bucket's sides changes a picture's aspect at 512 px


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


def is_aligned(model: Model, control: Size, target: Size, match_target: bool) -> bool:
    """Tell whether a control takes its target's size and crop, so that their pixels line up.

    With `match_target`, it does if it has the target's shape, apart from the rounding of the target's bucket.
    """
    if model.has_aligned_controls:
        return True
    stretch = control[0] * target[1] / (control[1] * target[0])
    rounding = math.prod(1 + model.side_multiple / side for side in target)
    return match_target and max(stretch, 1 / stretch) < min(rounding, _MAX_ALIGNED_STRETCH)


def control_sizes(model: Model, control: Size, target: Size, match_target: bool, count: int = 1) -> tuple[Size, Size]:
    """Return a control picture's size for the VAE and for the text encoder. The second is (0, 0) if that sees none.

    With `match_target`, a control that keeps its own aspect is scaled to the target's area. `count` is the number of
    the target's controls.
    """
    spec = model.controls
    if spec is None:
        raise ValueError(f"{model.key} takes no control images")
    capped = capped_size(model, control, match_target, count)
    if spec.vae_area is None or is_aligned(model, control, target, match_target):
        for_vae = target
    elif capped:
        for_vae = _cropped_or_padded(capped, spec.side_multiple, _canvas_of(spec, count))
    else:
        area = math.prod(target) if match_target else spec.vae_area
        for_vae = _scaled_to_area(control, area, spec.side_multiple)
    if spec.vision is None:
        return for_vae, (0, 0)
    if spec.vision.area is None:
        return for_vae, for_vae
    return for_vae, _scaled_to_area(control, spec.vision.area, spec.side_multiple)


def capped_size(model: Model, control: Size, match_target: bool, count: int) -> Size | None:
    """Return the size that a control is scaled to before its edges are cropped or padded for the VAE.

    Returns None if the control is not capped, but scaled straight to the VAE's size.
    """
    spec = model.controls
    if match_target or spec is None or spec.capping is None or spec.vae_area is None:
        return None
    canvas = _canvas_of(spec, count)
    if canvas:
        return _within_canvas(control, spec.side_multiple, canvas)
    width, height = control
    scale = min(1, math.sqrt(spec.vae_area / (width * height)))
    return max(1, int(width * scale)), max(1, int(height * scale))


def _canvas_of(spec: ControlSpec, count: int) -> Canvas | None:
    return spec.capping.lone_canvas if spec.capping and count == 1 else None


def _within_canvas(size: Size, multiple: int, canvas: Canvas) -> Size:
    """Shrink a size until it fits the canvas together with its padding."""
    width, height = size
    scale = min(1, math.sqrt(canvas.area / (width * height)), canvas.max_side / max(size))
    while True:
        scaled = max(1, round(width * scale)), max(1, round(height * scale))
        if math.prod(_cropped_or_padded(scaled, multiple, canvas)) <= canvas.area:
            return scaled
        scale *= _SHRINKING_STEP


def _cropped_or_padded(size: Size, multiple: int, canvas: Canvas | None) -> Size:
    """Round the sides down to a multiple, or up if there is a canvas."""
    if canvas:
        width, height = (max(canvas.min_side, math.ceil(side / multiple) * multiple) for side in size)
    else:
        width, height = (max(1, side // multiple) * multiple for side in size)
    return width, height


def _scaled_to_area(size: Size, area: int, multiple: int) -> Size:
    aspect = size[0] / size[1]
    width = math.sqrt(area * aspect)
    height = width / aspect
    return max(1, round(width / multiple)) * multiple, max(1, round(height / multiple)) * multiple
