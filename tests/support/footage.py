"""Videos with known scenes, made of photos."""

import functools
import importlib.resources

import av
import numpy as np
from PIL import Image

PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")
SIZE = (96, 64)


@functools.cache
def _wide(which, size):
    with Image.open(importlib.resources.files("skimage") / "data" / PHOTOS[which % len(PHOTOS)]) as image:
        pixels = np.asarray(image.convert("RGB").resize((2 * size[0], size[1])))
    return np.hstack([pixels, pixels[:, ::-1]])  # a pan over it never meets an edge


def shot(which, frames, speed=1, first=0, size=SIZE):
    """Return the frames of a pan over a photo, at `speed` pixels a frame."""
    offsets = (first + int(speed * index) for index in range(frames))
    return [np.roll(_wide(which, size), -offset, axis=1)[:, : size[0]] for offset in offsets]


def blend(before, after):
    """Dissolve one run of frames into another of the same length."""
    shares = np.linspace(0, 1, len(before) + 2)[1:-1]
    return [((1 - s) * a + s * b).astype(np.uint8) for s, a, b in zip(shares, before, after, strict=True)]


def write_video(path, frames, codec="libx264", *, fps=16, container=None, pts=None, edit=list, muxer=None, **options):
    """Encode frames. `edit` changes the list of packets, `muxer` has the container's options, and `pts` the times."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container, options=muxer or {}) as file:
        stream = file.add_stream(codec, rate=fps, options={key: str(value) for key, value in options.items()})
        stream.bit_rate = 0 if codec == "libx264" else 1_000_000
        packets = []
        for index, pixels in enumerate(frames):
            if not index:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = pts[index] if pts else index
            packets += stream.encode(frame)
        file.mux(edit(packets + stream.encode()))
    return path
