"""Decoding one item with its controls and mask. This runs on several threads."""

import math
from dataclasses import dataclass
from pathlib import Path

from PIL import UnidentifiedImageError

from lorapod.config.schema import DatasetConfig
from lorapod.data import images, video
from lorapod.data.items import Item, Picture
from lorapod.data.walk import repeats_of
from lorapod.models import Model
from lorapod.models.spec import LatentSpec

_LONGEST_CONTROL = 100  # Qwen's processor refuses an aspect beyond 200
_MASK_ASPECT_SLACK = 0.05


@dataclass(frozen=True, kw_only=True)
class Candidate:
    name: str
    path: Path
    promised: bool  # its suffix says that it is a picture or a clip
    controls: list[Path]
    mask: Path | None


@dataclass(frozen=True)
class DecodedItem:
    item: Item
    likenesses: tuple[bytes, ...]  # a picture's and its first control's, or those of some of a clip's frames
    seconds: float = 0
    animated: bool = False


@dataclass(frozen=True)
class BadFile:
    problem: str  # finishes the sentence "<file> ..."


@dataclass(frozen=True)
class SkippedFile:
    reason: str


class _BadError(Exception):
    pass


def check(
    candidate: Candidate, model: Model, dataset: DatasetConfig, most_pixels: int
) -> DecodedItem | BadFile | SkippedFile | None:
    """None for a file that is no picture or clip, and did not claim to be."""
    try:
        return _check(candidate, model, dataset, most_pixels)
    except (_BadError, images.TooLargeError) as error:
        return BadFile(str(error))
    except UnidentifiedImageError:
        return (
            BadFile("is not a picture or clip that can be read: replace or remove it") if candidate.promised else None
        )
    except images.ERRORS as error:
        return BadFile(f"cannot be decoded ({str(error).strip()}): replace or remove it")


def _check(candidate: Candidate, model: Model, dataset: DatasetConfig, most_pixels: int) -> DecodedItem | SkippedFile:
    path, mask, look, clip = candidate.path, candidate.mask, None, None
    try:
        look = images.look_at(path, most_pixels)
    except UnidentifiedImageError:
        if path.suffix.lower() not in video.SUFFIXES and not video.is_clip(path):
            raise
        if model.kind != "video":
            return SkippedFile(f"{model.key} trains on stills, not clips")
        if dataset.num_frames == 1:
            return SkippedFile("num_frames is 1: set num_frames, to 33 say, to train on clips")
        clip = video.probe_clip(path, most_pixels)
    size = look.size if look else clip.size  # type: ignore[union-attr]
    if mask:
        mask_look = _partner("mask", mask, most_pixels)
        if abs(math.log(mask_look.size[0] * size[1] / (mask_look.size[1] * size[0]))) > _MASK_ASPECT_SLACK:
            raise _BadError(f"has a mask, {mask.name}, of another shape: give it the picture's proportions")
        _require_weight(mask_look, dataset, from_alpha=False)
    elif dataset.alpha_mask and look and look.small.mode == "RGBA":
        _require_weight(look, dataset, from_alpha=True)
        mask = path
    frames = _frames(clip, dataset, model.spec.latent) if clip else ()
    controls = [_control(control, most_pixels) for control in candidate.controls]
    item = Item(
        name=candidate.name,
        path=path,
        size=size,
        frames=frames,
        controls=tuple(picture for picture, _ in controls),
        mask=mask,
        repeats=next(filter(None, map(repeats_of, reversed(candidate.name.split("/")[:-1]))), 1),
    )
    likenesses = clip.likenesses if clip else (look.likeness, *(each for _, each in controls[:1]))  # type: ignore[union-attr]
    return DecodedItem(item, likenesses, clip.seconds if clip else 0, bool(look and look.animated))


def _partner(kind: str, path: Path, most_pixels: int) -> images.Look:
    try:
        return images.look_at(path, most_pixels)
    except images.TooLargeError as error:
        raise _BadError(f"has a {kind}, {path.name}, that {error}") from None
    except images.ERRORS:
        raise _BadError(f"has a {kind}, {path.name}, that cannot be decoded: replace it") from None


def _control(path: Path, most_pixels: int) -> tuple[Picture, bytes]:
    """With its likeness."""
    look = _partner("control", path, most_pixels)
    if str(path).encode(errors="replace").decode() != str(path):  # a preview names it in the job file
        raise _BadError("has a control whose name is not valid UTF-8: rename both")
    if max(look.size) > _LONGEST_CONTROL * min(look.size):
        raise _BadError(f"has a control, {path.name}, that is too narrow for the text encoder: crop it")
    return Picture(path, look.size), look.likeness


def _require_weight(look: images.Look, dataset: DatasetConfig, *, from_alpha: bool) -> None:
    darkest, lightest = images.as_mask(look.small, from_alpha=from_alpha).getextrema()
    if not dataset.mask_min_value and (darkest == 255 if dataset.invert_mask else lightest == 0):
        raise _BadError("is wholly masked out, which leaves nothing to learn: make the part to learn white")


def _frames(clip: video.Clip, dataset: DatasetConfig, latent: LatentSpec) -> tuple[int, ...]:
    count, spread = latent.fit_frames(dataset.num_frames), dataset.shrink_video_to_frames
    has = len(clip.times) if spread else clip.frames_at(dataset.fps)
    if has < count:
        rate = "" if spread else f" at {dataset.fps:g} fps"
        raise _BadError(f"has only {has} frames{rate}: lower num_frames to {latent.frames_within(has)} or remove it")
    return tuple(clip.spread(count) if spread else clip.by_time(count, dataset.fps))
