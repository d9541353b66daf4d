"""The picture that an image-to-video preview starts from: a picture file, or the first frame of a clip."""

from pathlib import Path

from PIL import Image

from lorapod.data.media import images, video
from lorapod.data.media.containers import opened
from lorapod.models.sizes import Size


def is_clip(path: Path) -> bool:
    """Tell a clip from a picture as a dataset's scan does."""
    return not images.is_picture(str(path)) and (path.suffix.lower() in video.SUFFIXES or video.is_clip(path))


def probe_size(path: Path, most_pixels: int) -> Size:
    """Check the picture by decoding it, and return its size."""
    if is_clip(path):
        with opened(path) as stream:
            images.require_size((stream.width, stream.height), most_pixels)
        return read_first_frame(path).size
    return images.probe_picture(path, most_pixels).size


def read_first_frame(clip: Path) -> Image.Image:
    with video.decoding(clip):
        (frame,) = video.read_frames(clip, [0])
    return frame
