"""Small copies of the dataset's pictures and clips, in formats that every browser shows. Each is made once."""

import itertools
import shutil
from collections.abc import Collection, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from lorapod.core.files import atomic_path
from lorapod.data.media import images, video
from lorapod.run_state.fingerprint import digest

_SIDE = 480  # twice a tile's width, for sharp screens
_JPEG_QUALITY = 82


class DatasetThumbnails:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def still(self, file: Path, frame: int | None = None) -> Path:
        """Return a JPEG of a picture, or of one frame of a clip."""
        path = self._folder / file.name / f"{frame}.jpg"
        if path.exists():
            return path
        enough = (_SIDE, _SIDE)
        with images.decoding(file, enough=enough) if frame is None else video.decoding(file):
            image = images.read_image(file, enough=enough) if frame is None else next(video.read_frames(file, [frame]))
            image.thumbnail(enough)
        image.info = {}  # Pillow would write some of the photo's own metadata again.
        with atomic_path(path) as partial:
            image.save(partial, "JPEG", quality=_JPEG_QUALITY)
        return path

    def clip(self, file: Path, frames: Sequence[int], fps: float) -> Path:
        """Return an MP4 of exactly these frames."""
        import av

        path = self._folder / file.name / f"{digest([frames, fps])[:16]}.mp4"
        if path.exists():
            return path
        with atomic_path(path) as partial, video.decoding(file), av.open(str(partial), "w", "mp4") as output:
            rate = Fraction(fps).limit_denominator(1001)
            stream: Any = output.add_stream("libx264", rate=rate, options={"preset": "veryfast"})
            pictures = video.read_frames(file, frames)
            first = next(pictures)
            scale = min(1, _SIDE / max(first.size))
            size = (_even(scale * first.width), _even(scale * first.height))
            stream.width, stream.height = size
            for picture in itertools.chain([first], pictures):
                output.mux(stream.encode(av.VideoFrame.from_image(images.cover(picture, size))))
            output.mux(stream.encode())
        return path

    def keep_only(self, file_names: Collection[str]) -> None:
        for folder in self._folder.glob("*"):
            if folder.name not in file_names:
                shutil.rmtree(folder, ignore_errors=True)


def _even(side: float) -> int:
    """Round a side for H.264, which stores colour at half the resolution."""
    return max(2, 2 * round(side / 2))
