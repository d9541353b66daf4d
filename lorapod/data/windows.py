"""Choosing the windows of a clip: the runs of frames that are trained, each as an item of its own."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from lorapod.config.schema import DatasetConfig
from lorapod.data.items import Item
from lorapod.data.media.video import Clip, telling_hashes
from lorapod.data.walk import stem_of
from lorapod.models.spec import LatentSpec

_BLACK_EDGE_SECONDS = 0.25
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Side = Annotated[int, Field(gt=0, le=2**16)]
_ThumbnailHash = Annotated[bytes, Field(min_length=8 * 8 * 3, max_length=8 * 8 * 3)]


class Window(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    frames: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    start: _Seconds
    end: _Seconds
    size: tuple[_Side, _Side]
    thumbnail_hashes: Annotated[tuple[_ThumbnailHash, ...], Field(min_length=1, max_length=4)]
    source_frames: tuple[int, ...] = ()  # in a client's copy: the indexes that the frames have in the original


class PackedWindow(BaseModel):
    """The comment in a client's copy of a window. With it, a worker trains the copy as the item that it was."""

    settings: tuple[int, float, bool, list[int]]  # those for which the copy was made
    window: Window


@dataclass(frozen=True)
class Cut:
    windows: list[Window]
    found: int  # how many there were before `max_clips_per_video` was applied

    @property
    def keeps_file_name(self) -> bool:
        return self.found == 1 and self.windows[0].frames[0] == 0


def packed_comment(item: Item, hashes: tuple[bytes, ...], frames: tuple[int, ...], dataset: DatasetConfig) -> str:
    """Write the comment for a copy of an item, in which its frames have the indexes `frames`."""
    window = Window(
        frames=frames,
        start=item.start,
        end=item.end,
        size=item.size,
        thumbnail_hashes=hashes,
        source_frames=item.original_frames,
    )
    return PackedWindow(settings=_settings_of(dataset), window=window).model_dump_json()


def cut_clip(clip: Clip, dataset: DatasetConfig, latent: LatentSpec) -> Cut:
    """Choose a clip's windows. There is at least one, which has a single frame if the clip is very short."""
    count = latent.fit_frames(dataset.num_frames)
    packed = _packed_window(clip, dataset, count)
    if packed:
        return Cut([packed], 1)
    if dataset.shrink_video_to_frames:
        frames = clip.spread(_length(len(clip.times), count, latent))
        return Cut([_whole(clip, frames, clip.seconds)], 1)

    available = clip.frames_at(dataset.fps)
    length = _length(available, count, latent)
    from_start = Cut([_whole(clip, clip.by_time(length, dataset.fps), length / dataset.fps)], 1)
    if not dataset.cut_videos or length == 1:
        return from_start
    scenes = [scene for scene in clip.scenes() if not _is_black_edge(clip, scene)]
    if len(scenes) < 2 and available < 2 * count:
        return from_start
    windows = [window for scene in scenes for window in _windows_in(clip, scene, count, dataset.fps, latent)]
    if not windows:
        return _best_of_brief_scenes(clip, scenes, dataset.fps) or from_start
    if [window.frames for window in windows] == [from_start.windows[0].frames]:
        return from_start
    kept = min(len(windows), dataset.max_clips_per_video)
    return Cut([windows[number * len(windows) // kept] for number in range(kept)], len(windows))


def as_item(whole: Item, window: Window, *, keeps_file_name: bool) -> Item:
    """Make a window's item from that of its file."""
    return replace(
        whole,
        name=whole.name if keeps_file_name else window_name(whole.name, window.start),
        size=window.size,
        frames=window.frames,
        source_frames=window.source_frames,
        start=window.start,
        end=window.end,
        video=None if keeps_file_name else whole.name,
    )


def window_name(file_name: str, start: float) -> str:
    """Name a window after its file and its start, as in `walk@01m12.50s.mp4`. Every system allows such a file name."""
    minutes, hundredths = divmod(round(start * 100), 6000)
    stem = stem_of(file_name)
    return f"{stem}@{minutes:02}m{hundredths / 100:05.2f}s{file_name[len(stem) :] or '.mp4'}"


def window_of(stem: str) -> tuple[str, str]:
    """Split a window's stem into its video's stem and its start, such as "@01m12.50s". Other stems have no start."""
    match = re.fullmatch(r"(.+)(@\d+m\d\d\.\d\ds)", stem)
    return (match[1], match[2]) if match else (stem, "")


def _length(available: int, count: int, latent: LatentSpec) -> int:
    """Return `count` if there are so many frames, or else the most of 1, 5, 9, 17, 33, 65 and so on that fit.

    The steps are large because each length is a bucket, which costs a compilation and a CUDA graph.
    """
    if available >= count:
        return count
    latent_frames = (available - 1) // latent.temporal
    return 1 + latent.temporal * (1 << latent_frames.bit_length() >> 1)


def _is_black_edge(clip: Clip, scene: range) -> bool:
    """Tell whether a scene is only the few black frames with which many exported clips begin or end."""
    is_at_edge = scene.start == 0 or scene.stop == len(clip.times)
    is_brief = clip.time_of(scene.stop) - clip.time_of(scene.start) <= _BLACK_EDGE_SECONDS
    return is_at_edge and is_brief and all(map(clip.finder.is_black, scene))


def _whole(clip: Clip, frames: list[int], seconds: float) -> Window:
    return Window(
        frames=tuple(frames), start=0, end=round(seconds, 3), size=clip.size, thumbnail_hashes=clip.thumbnail_hashes
    )


def _windows_in(clip: Clip, scene: range, count: int, fps: float, latent: LatentSpec) -> Iterator[Window]:
    """Yield a scene's windows, one after the other. Those that are black, or hold a single frame, show no motion."""
    start, end = clip.time_of(scene.start), clip.time_of(scene.stop)
    length = _length(clip.frames_at(fps, start, end), count, latent)
    scene_hash = None
    while length > 1 and start < end and clip.frames_at(fps, start, end) >= length:
        frames = [min(index, scene[-1]) for index in clip.by_time(length, fps, start)]
        if frames[0] == frames[-1]:
            start = clip.time_of(frames[0] + 1)
            continue
        samples = (frames[0], frames[length // 2], frames[-1])
        if not all(map(clip.finder.is_black, samples)):
            hashes = telling_hashes([clip.finder.thumbnail_hash(index) for index in samples])
            # A scene's windows share this hash, so that validation holds out all of them or none.
            scene_hash = scene_hash or hashes[0]
            yield _window(clip, frames, start, fps, (*hashes, scene_hash))
        start += length / fps


def _best_of_brief_scenes(clip: Clip, scenes: list[range], fps: float) -> Cut | None:
    """Take one frame of a video whose scenes are all too brief or too still for a window, such as a slide show."""
    if len(scenes) < 2:
        return None
    first = max(scenes, key=len).start
    return Cut([_window(clip, [first], clip.times[first], fps, (clip.finder.thumbnail_hash(first),))], 1)


def _window(clip: Clip, frames: list[int], start: float, fps: float, hashes: tuple[bytes, ...]) -> Window:
    size = clip.size_at(frames[0])
    end = start + len(frames) / fps
    return Window(frames=tuple(frames), start=round(start, 3), end=round(end, 3), size=size, thumbnail_hashes=hashes)


def _packed_window(clip: Clip, dataset: DatasetConfig, count: int) -> Window | None:
    """Return the window that a client packed, unless this is another file or the job has other settings."""
    with contextlib.suppress(ValidationError):
        packed = PackedWindow.model_validate_json(clip.comment)
        frames = packed.window.frames
        fits = len(frames) <= count and list(frames) == sorted(frames) and frames[-1] < len(clip.times)
        if fits and packed.settings == _settings_of(dataset):
            return packed.window
    return None


def _settings_of(dataset: DatasetConfig) -> tuple[int, float, bool, list[int]]:
    return dataset.num_frames, dataset.fps, dataset.shrink_video_to_frames, list(dataset.resolution)
