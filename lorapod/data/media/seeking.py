"""Decoding a video from any frame, without decoding all that comes before it.

A frame is known by its index in a decode from the start. Only such a decode shows which index a keyframe has, so each
process makes one, and remembers the keyframes.
"""

import bisect
import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorapod.core.threads import THREADS
from lorapod.data.media.bookmarks import Frame, Frames
from lorapod.data.media.containers import opened, packets_of
from lorapod.data.media.frames import as_shown, decoded, decoder_of

_NEAR_START = 120  # frames that are cheaper to decode than to look up
_LONG_SECONDS = 30  # A longer video is decoded on several threads.
_VIDEOS_REMEMBERED = 4096
_Mark = tuple[int, int, int]  # what tells a packet from all others: its position in the file, its pts and its size


@dataclass
class _Keyframes:
    lock: threading.Lock = field(default_factory=threading.Lock)
    marks: list[tuple[int, _Mark]] | None = None  # by frame index, once the whole video has been decoded


def all_frames(path: Path, stream: Any) -> Iterator[Any]:
    """Decode a whole video that has just been opened, and remember its keyframes."""
    from av.video.frame import PictureType

    if (stream.container.duration or 0) > _LONG_SECONDS * 1e6:
        stream.thread_type = "AUTO"
        stream.thread_count = THREADS
    marks = []
    marks_by_pts = {}
    indexes = itertools.count()
    decode = decoder_of(stream)
    for packet in packets_of(stream):
        if packet.is_keyframe and packet.pts is not None and packet.pos is not None:
            marks_by_pts[packet.pts] = _mark_of(packet)
        for frame in decode(packet):
            index = next(indexes)
            mark = marks_by_pts.pop(frame.pts, None)
            if mark and frame.key_frame and frame.pict_type == PictureType.I:
                marks.append((index, mark))
            yield frame
    _keyframes_of(path).marks = marks


def frames_from(path: Path, first: int) -> tuple[int, Frames]:
    """Return the index at or before `first` where decoding can start, and the frames from there on."""
    keyframe = _keyframe_before(path, first) if first > _NEAR_START else None
    if keyframe is None:
        return 0, _from_start(path)
    start, mark = keyframe
    return start, _from_keyframe(path, start, mark)


def _from_start(path: Path) -> Frames:
    with opened(path) as stream:
        for index, frame in enumerate(decoded(packets_of(stream), stream)):
            yield Frame(index, functools.partial(as_shown, frame, stream))


def _from_keyframe(path: Path, start: int, mark: _Mark) -> Frames:
    with _opened_at(path, mark) as (stream, packets):
        # In an open group of pictures, some frames are stored after the keyframe, but shown before it.
        frames = itertools.dropwhile(lambda frame: frame.pts != mark[1], decoded(packets, stream))
        for index, frame in enumerate(frames, start):
            yield Frame(index, functools.partial(as_shown, frame, stream))


def _keyframe_before(path: Path, index: int) -> tuple[int, _Mark] | None:
    keyframes = _keyframes_of(path)
    with keyframes.lock:
        if keyframes.marks is None:
            with opened(path) as stream:
                for _ in all_frames(path, stream):
                    pass
    marks = keyframes.marks or []
    count = bisect.bisect(marks, index, key=lambda entry: entry[0])
    return marks[count - 1] if count else None


@contextlib.contextmanager
def _opened_at(path: Path, mark: _Mark) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Yield the stream, and its packets from the marked one on."""
    import av

    position, pts, _ = mark
    with opened(path) as stream:
        found = None
        with contextlib.suppress(av.FFmpegError):
            # Some containers seek by the time of decoding, which is a little earlier.
            stream.container.seek(pts - round(1 / stream.time_base), stream=stream)
            packets = stream.container.demux(stream)
            found = next((packet for packet in packets if (packet.pos or 0) >= position), None)
        if found is not None and _mark_of(found) == mark:
            yield stream, itertools.chain([found], packets)
            return
    # The file has no usable index, or its clock jumps. Skipping packets is still far cheaper than decoding them.
    with opened(path) as stream:
        yield stream, itertools.dropwhile(lambda packet: _mark_of(packet) != mark, stream.container.demux(stream))


def _mark_of(packet: Any) -> _Mark:
    return packet.pos, packet.pts, packet.size


def _keyframes_of(path: Path) -> _Keyframes:
    stat = path.stat()
    return _keyframes_of_version(path, stat.st_size, stat.st_mtime_ns)


@functools.lru_cache(_VIDEOS_REMEMBERED)
def _keyframes_of_version(_path: Path, _size: int, _modified: int) -> _Keyframes:
    return _Keyframes()
