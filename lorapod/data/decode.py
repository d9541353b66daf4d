"""Decoding one item with its controls and mask. This runs on several threads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from PIL import UnidentifiedImageError

from lorapod.config.schema import DatasetConfig
from lorapod.core.advice import key_or_label, param_with_flag
from lorapod.core.unicode import is_valid_unicode
from lorapod.data.items import Item, Picture
from lorapod.data.media import images, video
from lorapod.data.media.flaws import Flaw
from lorapod.data.media.unreadable import cause_of
from lorapod.data.walk import plain_name, repeats_in_folders
from lorapod.data.windows import as_item, cut_clip
from lorapod.models import Model
from lorapod.models.spec import Size

_MAX_CONTROL_ASPECT = 100  # Qwen's processor refuses an aspect beyond 200
_MASK_ASPECT_TOLERANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A file that may be a picture or a clip, with the controls and the mask that match its name."""

    name: str
    path: Path
    has_media_suffix: bool
    controls: list[Path]
    mask: Path | None


@dataclass(frozen=True)
class DecodedItem:
    item: Item
    thumbnail_hashes: tuple[bytes, ...]  # a picture's and its first control's, or those of some of a clip's frames
    seconds: float = 0
    animated: bool = False
    flaw: Flaw | None = None
    windows: tuple["DecodedItem", ...] = ()  # for a video that was cut: the items that are trained in its place
    windows_found: int = 0  # how many its video gave, before `max_clips_per_video` was applied


@dataclass(frozen=True)
class BadFile:
    problem: str  # finishes the sentence "<file> ..."


@dataclass(frozen=True)
class SkippedFile:
    reason: str


class _BadFileError(ValueError):
    """An item cannot be trained. The message finishes the sentence "<file> ..."."""


def decode_item(
    candidate: Candidate, model: Model, dataset: DatasetConfig, most_pixels: int
) -> DecodedItem | BadFile | SkippedFile | None:
    """Decode and check one item. Returns None for a file that is no picture or clip, and did not claim to be."""
    try:
        return _decode(candidate, model, dataset, most_pixels)
    except (_BadFileError, images.TooLargeError) as error:
        return BadFile(str(error))
    except UnidentifiedImageError:
        if candidate.has_media_suffix:
            return BadFile(cause_of(candidate.path) or "is not an image or clip that can be read: replace or remove it")
        return None
    except images.ERRORS as error:
        return BadFile(cause_of(candidate.path) or f"cannot be decoded ({str(error).strip()}): replace or remove it")


def _decode(candidate: Candidate, model: Model, dataset: DatasetConfig, most_pixels: int) -> DecodedItem | SkippedFile:
    path = candidate.path
    try:
        picture = images.probe_picture(path, most_pixels)
    except UnidentifiedImageError:
        if path.suffix.lower() not in video.SUFFIXES and not video.is_clip(path):
            raise
        return _decode_clip(candidate, model, dataset, most_pixels)

    if picture.animated and model.kind == "video" and dataset.num_frames > 1:
        return _decode_clip(candidate, model, dataset, most_pixels)
    if model.starts_from_picture:
        return SkippedFile(f"{model.key} learns motion from clips, and cannot train on still images: give it clips")
    mask = candidate.mask
    if mask:
        _check_mask_file(mask, picture.size, dataset, most_pixels)
    elif dataset.alpha_mask and picture.small.mode == "RGBA":
        _require_unmasked_area(picture, dataset, from_alpha=True)
        mask = path
    controls = {control: _probe_control(control, most_pixels) for control in candidate.controls}
    hashes = [picture.thumbnail_hash]
    if controls:
        hashes.append(controls[candidate.controls[0]].thumbnail_hash)
    item = _item(candidate, picture.size, mask, controls)
    return DecodedItem(item, tuple(hashes), animated=bool(picture.animated), flaw=picture.flaw)


def _decode_clip(
    candidate: Candidate, model: Model, dataset: DatasetConfig, most_pixels: int
) -> DecodedItem | SkippedFile:
    if model.kind != "video":
        return SkippedFile(f"{model.key} trains on still images, not on clips")
    if dataset.num_frames == 1:
        return SkippedFile(
            f"clips are not trained while {key_or_label('num_frames')} is 1: set {param_with_flag('num_frames')} "
            "higher, such as to 33"
        )
    if model.starts_from_picture and not is_valid_unicode(str(candidate.path)):  # a preview names it in the job file
        raise _BadFileError("has a name that is not valid UTF-8: rename it")
    clip = video.probe_clip(candidate.path, most_pixels)
    cut = cut_clip(clip, dataset, model.spec.latent)
    if model.starts_from_picture and len(cut.windows[0].frames) == 1:
        shortest = model.spec.latent.temporal + 1
        return SkippedFile(
            f"{model.key} learns motion, which needs a scene of at least {shortest} frames at {dataset.fps:g} fps"
        )
    if candidate.mask:
        for size in {window.size for window in cut.windows}:
            _check_mask_file(candidate.mask, size, dataset, most_pixels)
    controls = {control: _probe_control(control, most_pixels) for control in candidate.controls}
    whole = _item(candidate, clip.size, candidate.mask, controls)
    windows = tuple(
        DecodedItem(
            as_item(whole, window, keeps_file_name=cut.keeps_file_name),
            window.thumbnail_hashes,
            seconds=clip.seconds,
            windows_found=cut.found,
        )
        for window in cut.windows
    )
    return windows[0] if cut.keeps_file_name else DecodedItem(whole, clip.thumbnail_hashes, windows=windows)


def _item(
    candidate: Candidate,
    size: Size,
    mask: Path | None,
    controls: Mapping[Path, images.PictureProbe],
) -> Item:
    return Item(
        name=candidate.name,
        path=candidate.path,
        size=size,
        controls=tuple(Picture(path, controls[path].size) for path in candidate.controls),
        mask=mask,
        repeats=repeats_in_folders(candidate.name) or 1,
    )


def _probe_partner(kind: str, path: Path, most_pixels: int) -> images.PictureProbe:
    """Decode a control or a mask, and report its problems as its item's."""
    try:
        return images.probe_picture(path, most_pixels)
    except images.TooLargeError as error:
        raise _BadFileError(f"has a {kind}, {plain_name(path.name)}, that {error}") from None
    except images.ERRORS:
        raise _BadFileError(
            f"has a {kind}, {plain_name(path.name)}, that cannot be decoded: replace that file"
        ) from None


def _probe_control(path: Path, most_pixels: int) -> images.PictureProbe:
    control = _probe_partner("control image", path, most_pixels)
    if not is_valid_unicode(str(path)):  # a preview names it in the job file
        raise _BadFileError("has a control image whose name is not valid UTF-8: rename both files")
    if max(control.size) > _MAX_CONTROL_ASPECT * min(control.size):
        raise _BadFileError(
            f"has a control image, {path.name}, that is too narrow for the text encoder: crop its long side"
        )
    return control


def _check_mask_file(path: Path, size: Size, dataset: DatasetConfig, most_pixels: int) -> None:
    mask = _probe_partner("mask", path, most_pixels)
    aspect_ratio = mask.size[0] * size[1] / (mask.size[1] * size[0])
    if abs(math.log(aspect_ratio)) > _MASK_ASPECT_TOLERANCE:
        raise _BadFileError(
            f"has a mask, {plain_name(path.name)}, of another shape: give the mask the same proportions"
        )
    _require_unmasked_area(mask, dataset, from_alpha=False)


def _require_unmasked_area(mask: images.PictureProbe, dataset: DatasetConfig, *, from_alpha: bool) -> None:
    darkest, lightest = images.as_mask(mask.small, from_alpha=from_alpha).getextrema()
    hides_everything = darkest == 255 if dataset.invert_mask else lightest == 0
    if hides_everything and not dataset.mask_min_value:
        raise _BadFileError("is completely masked out: change its mask so that some of it is learned")
