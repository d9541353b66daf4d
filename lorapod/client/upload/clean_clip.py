"""Copies of clips that hold only what is trained: no location, date, sound, cover picture or track of sensor data."""

import contextlib
import itertools
import math
from pathlib import Path

from lorapod.data.clip_copy import REPRODUCIBLE, write_frames
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.media import images, video
from lorapod.data.media.containers import opened, packets_of
from lorapod.data.windows import packed_comment
from lorapod.models import Model

# The codecs whose packets are copied, each with the FFmpeg filter that drops the packets' own metadata. Some cameras
# write their position into H.264's and HEVC's SEI messages. Motion JPEG is not here, as its frames can hold EXIF.
_PACKET_FILTERS = {
    "h264": "filter_units=remove_types=6",
    "hevc": "filter_units=remove_types=39|40",
    "av1": "filter_units=remove_types=5",
    **dict.fromkeys(("vp8", "vp9", "mpeg4", "prores", "h263", "flv1", "wmv1", "wmv2", "wmv3", "vc1"), "null"),
}
_CONTAINERS = ("mp4", "matroska", "flv", "asf")  # None of them takes every codec.
_MAX_FRAMES_PER_TRAINED = 8  # A copied stream has the frames between the trained ones too, as 120 fps has at 16.


def write_clean_clip(model: Model, dataset: ScannedDataset, item: Item, target: Path) -> None:
    """Write a copy of one item's frames, which a worker reads as that same item.

    A short clip's video is copied as it is, up to its last trained frame, if that works. Otherwise the trained frames
    are encoded again, no larger than training needs.
    """
    import av

    hashes = tuple(dataset.thumbnail_hashes[item.name])
    is_short = not item.video and item.frames[-1] < _MAX_FRAMES_PER_TRAINED * len(item.frames)
    if is_short and not images.is_animation(item.path):
        comment = packed_comment(item, hashes, item.frames, dataset.settings)
        for container in _CONTAINERS:
            with contextlib.suppress(ValueError, av.FFmpegError):
                _copy_video(item, target, container, comment)
                if _reads_the_same(target, item, comment):
                    return

    width, height = item.size
    scale = min(1, max(max(bucket[0] / width, bucket[1] / height) for bucket in dataset.buckets_of(item, model)))
    size = (math.ceil(width * scale), math.ceil(height * scale))
    comment = packed_comment(item, hashes, tuple(range(len(item.frames))), dataset.settings)
    write_frames(item, dataset.settings.fps, size, target, lossless=is_short and scale == 1, comment=comment)


def _copy_video(item: Item, target: Path, container: str, comment: str) -> None:
    """Copy the video's packets into a new container. Raise ValueError if they cannot be copied."""
    import av
    from av.bitstream import BitStreamFilterContext

    needed = _count_needed_packets(item)
    with (
        opened(item.path) as stream,
        target.open("wb") as file,  # av leaves its own file open after an error, and Windows could not delete it.
        av.open(file, "w", container, options=REPRODUCIBLE) as output,
    ):
        codec = stream.codec_context.codec.canonical_name
        if codec not in _PACKET_FILTERS:
            raise ValueError(f"the frames of {codec} may hold metadata")
        output.metadata["comment"] = comment
        copy = output.add_stream_from_template(stream, opaque=True)
        packet_filter = BitStreamFilterContext(_PACKET_FILTERS[codec], stream, copy)
        if stream.sample_aspect_ratio:  # The old container's value overrides the codec's.
            copy.codec_context.sample_aspect_ratio = stream.sample_aspect_ratio
        packets = (packet for packet in itertools.islice(packets_of(stream), needed) if packet.size)
        for packet in itertools.chain(packets, [None]):  # None marks the end.
            for filtered in packet_filter.filter(packet):
                filtered.time_base = stream.time_base
                filtered.stream = copy
                output.mux(filtered)


def _count_needed_packets(item: Item) -> int:
    """Count the packets that a decoder takes until it gives the last trained frame."""
    frames = 0
    with video.decoding(item.path), opened(item.path) as stream:
        for count, packet in enumerate(packets_of(stream), 1):
            frames += len(packet.decode())
            if frames > item.frames[-1]:
                return count
    raise ValueError(f"it ends before frame {item.frames[-1] + 1}")


def _reads_the_same(copy: Path, item: Item, comment: str) -> bool:
    """Tell whether a copy passes a worker's scan, and has kept its comment and every trained pixel."""
    clip = video.probe_clip(copy, most_pixels=2**40)  # The scan has already applied the limit on pixels.
    with video.decoding(item.path):
        pairs = zip(video.read_frames(item.path, item.frames), video.read_frames(copy, item.frames), strict=True)
        return clip.comment == comment and all(original == copied for original, copied in pairs)
