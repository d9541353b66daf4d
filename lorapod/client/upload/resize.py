"""Pictures no larger than training will use them."""

import io
import math
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from lorapod.data import images
from lorapod.models.sizes import Size

Uses = Callable[[Size], list[Size]]  # the sizes at which a picture of some size is used
_WORTH_IT = 0.9  # of its width


def smallest_size(size: Size, uses: Uses) -> Size:
    """That covers every use, and leads to the very same ones."""
    wanted = uses(size)
    scale = max(max(width / size[0], height / size[1]) for width, height in wanted)
    for width in range(math.ceil(scale * size[0]), math.floor(_WORTH_IT * size[0])):
        exact = width * size[1] / size[0]
        for smaller in ((width, height) for height in (round(exact), math.ceil(exact))):
            if smaller[1] >= scale * size[1] and uses(smaller) == wanted:
                return smaller
    return size


def shrunk(path: Path, size: Size, uses: Uses, *, lossless: bool = False) -> bytes | Path:
    """The file itself, unless a smaller picture is a smaller file too. What was lossless stays so."""
    if (smaller := smallest_size(size, uses)) == size:
        return path
    image = images.read_with_alpha(path, enough=(2 * max(smaller),) * 2).resize(smaller, Image.Resampling.LANCZOS)
    image.info, file = {}, io.BytesIO()  # it is upright and in sRGB now
    if lossless or image.mode == "RGBA" or not images.is_lossy(path) or _is_lossless_webp(path):
        image.save(file, "png", compress_level=3)
    else:
        image.save(file, "jpeg", quality=95, subsampling=0)
    return file.getvalue() if file.tell() < path.stat().st_size else path


def _is_lossless_webp(path: Path) -> bool:
    """Pillow does not tell. A WebP is a row of chunks, of which the picture's names its kind."""
    with path.open("rb") as file:
        if file.read(12)[8:] != b"WEBP":
            return False
        while (head := file.read(8)) and not head.startswith((b"VP8 ", b"VP8L")):
            length = int.from_bytes(head[4:], "little")
            file.seek(length + length % 2, io.SEEK_CUR)
    return head.startswith(b"VP8L")
