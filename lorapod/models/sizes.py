"""The size at which a picture is trained."""

import math

from lorapod.models import Model

Size = tuple[int, int]  # width, height


def bucket_size(size: Size, resolution: int, multiple: int) -> Size:
    """Keep the aspect, aim for an area of resolution squared, and do not enlarge a small picture."""
    width, height = size
    limit = resolution**2
    area = min(width * height, limit)
    scale = math.sqrt(area / (width * height))
    longest = max(multiple, limit // multiple**2 * multiple)  # binds only for a sliver of a picture

    def roundings(side: float) -> set[int]:
        return {min(longest, max(1, to(side / multiple)) * multiple) for to in (math.floor, math.ceil)}

    pairs = [(w, h) for w in roundings(width * scale) for h in roundings(height * scale)]
    return min(pairs, key=lambda pair: (pair[0] * pair[1] > limit, abs(pair[0] * pair[1] - area), pair))


def size_for_area(size: Size, area: int) -> Size:
    """Keep the aspect, scale to `area`, and round the sides to 32: how the edit models size a control."""
    aspect = size[0] / size[1]
    width = math.sqrt(area * aspect)
    return max(1, round(width / 32)) * 32, max(1, round(width / aspect / 32)) * 32


def control_sizes(model: Model, control: Size, target: Size, match_target: bool) -> tuple[Size, Size]:
    """As an edit model's VAE gets a control, and as its text encoder does."""
    if model.max_controls == 1:
        return target, size_for_area(control, 1024**2)
    return size_for_area(control, math.prod(target) if match_target else 1024**2), size_for_area(control, 384**2)


def fit_frames(count: int) -> int:
    """The video VAE takes 4n+1 frames; other counts are mapped as the stock pipeline maps them."""
    return count // 4 * 4 + 1
