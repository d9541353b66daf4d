import importlib.resources

import numpy as np
from PIL import Image

_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")
PLACE = b"12 Secret Street"


def located_exif(orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    exif[0x010E] = PLACE.decode()
    exif[0x8825] = {1: "N", 18: PLACE.decode()}
    return exif.tobytes()


def photo(path, size=(64, 64), which=0, caption=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with Image.open(importlib.resources.files("skimage") / "data" / _PHOTOS[which % len(_PHOTOS)]) as image:
        image.convert("RGB").resize(size).save(path, icc_profile=None)  # the rocket's is Adobe RGB
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8", newline="")
    return path


def photos(folder, count=2, size=(64, 64), first=0, captions=True):
    for n in range(count):
        photo(folder / f"{n}.png", size, first + n, f"picture {'very ' * n}number {n}" if captions else None)
    return folder


def clip(path, frames=9, fps=16, size=(64, 64), grey=lambda index: index * 2):
    """Each frame is one grey, so that a test can tell which frames were taken."""
    import av  # The GPU tests use this module on machines that lack av.

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=fps, options={"qp": "0"})
        stream.width, stream.height = size
        for index in range(frames):
            pixels = np.full((size[1], size[0], 3), grey(index), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


def moving_clips(folder, count=2, frames=5, size=(64, 64)):
    """Write clips with captions, in each of which a photo moves to the right."""
    import av

    folder.mkdir(parents=True, exist_ok=True)
    for n in range(count):
        with Image.open(importlib.resources.files("skimage") / "data" / _PHOTOS[n % len(_PHOTOS)]) as image:
            pixels = np.asarray(image.convert("RGB").resize(size))
        with av.open(str(folder / f"{n}.mp4"), "w") as container:
            stream = container.add_stream("libx264", rate=16, options={"qp": "0"})
            stream.width, stream.height = size
            for index in range(frames):
                frame = av.VideoFrame.from_ndarray(np.roll(pixels, 4 * index, axis=1), format="rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        (folder / f"{n}.txt").write_text(f"clip {'very ' * n}number {n}")
    return folder
