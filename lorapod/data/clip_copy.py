"""Writing a new clip that has only an item's trained frames, as they are shown."""

from fractions import Fraction
from pathlib import Path

from lorapod.data.items import Item
from lorapod.data.media import images, video
from lorapod.models.sizes import Size

REPRODUCIBLE = {"fflags": "+bitexact"}  # Without it, a file gets FFmpeg's version and random ids.
# A CRF of 18 or less counts as visually lossless. With one thread, the bytes do not depend on the cores.
_H264_OPTIONS = {"crf": "16", "preset": "veryfast", "threads": "1"}
_BT601 = 6  # the matrix with which FFmpeg converts RGB by default


def write_frames(
    item: Item, fps: float, size: Size, target: Path, *, lossless: bool = False, comment: str = ""
) -> None:
    """Write each trained frame once, at `fps` and in `size`."""
    import av
    import numpy as np

    rate = Fraction(fps).limit_denominator(10_000)
    container = "mov" if lossless else "mp4"
    with (
        video.decoding(item.path),
        target.open("wb") as file,  # av leaves its own file open after an error, and Windows could not delete it.
        av.open(file, "w", container, options=REPRODUCIBLE) as output,
    ):
        output.metadata["comment"] = comment
        if lossless:
            stream = output.add_stream("png", rate=rate)
            stream.pix_fmt = "rgb24"
        else:
            stream = output.add_stream("libx264", rate=rate, options=dict(_H264_OPTIONS))
            stream.pix_fmt = "yuv444p"  # it keeps the colours' detail, and allows odd sides
            stream.codec_context.colorspace = _BT601
        stream.width, stream.height = size
        for frame in video.read_frames(item.path, item.frames):
            picture = frame if frame.size == size else images.cover(frame, size)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(picture), format="rgb24")))
        output.mux(stream.encode())
