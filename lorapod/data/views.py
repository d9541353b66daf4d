"""The inputs of the encoders: pictures for the VAE, and prompts for the text encoder."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from lorapod.config.schema import ModelOptions
from lorapod.core.errors import JobError
from lorapod.data.items import Item, Picture
from lorapod.data.media import images, video
from lorapod.models import Model
from lorapod.models.sizes import Size, capped_size, control_sizes, is_aligned


@dataclass(frozen=True, kw_only=True, slots=True)
class View:
    """One file's pixels at one size and flip."""

    path: Path
    size: Size
    flip: tuple[bool, bool] = (False, False)  # left-right, top-bottom
    frames: tuple[int, ...] = ()  # the indexes of a clip's frames
    kind: Literal["target", "control", "mask", "alpha"] = "target"  # alpha: a mask from the alpha channel
    cropped: bool = True  # False stretches the picture instead, as the stock edit pipelines do
    scaled: Size | None = None  # if given, the picture is scaled to this, and only its edges are changed to fit `size`
    grey_frames: int = 0  # how many mid-grey frames follow those that are read

    @property
    def frame_count(self) -> int:
        """The number of frames that the VAE gets."""
        return max(1, len(self.frames)) + self.grey_frames

    @property
    def is_mask(self) -> bool:
        return self.kind in ("mask", "alpha")

    def read(self) -> list[Image.Image]:
        """Decode the frames, at the view's size and flip. A picture has one frame."""
        decoding = video.decoding if self.frames else images.decoding
        try:
            with decoding(self.path):
                return [self._resize_and_flip(frame) for frame in self._decode()]
        except images.ERRORS as error:
            raise JobError("dataset", f"{self.path} cannot be decoded ({error}). Replace or remove the file.") from None

    def _decode(self) -> Iterable[Image.Image]:
        if self.frames:
            return video.read_frames(self.path, self.frames)
        if self.is_mask:
            return [images.read_mask(self.path, from_alpha=self.kind == "alpha")]
        if self.kind == "control":
            return [images.read_control(self.path)]
        return [images.read_image(self.path)]

    def _resize_and_flip(self, image: Image.Image) -> Image.Image:
        if self.cropped:
            return images.flipped(images.cover(image, self.size), *self.flip)
        stretched = image.resize(self.scaled or self.size, Image.Resampling.LANCZOS)
        if self.scaled:
            stretched = _cropped_or_padded(stretched, self.size)
        return images.flipped(stretched, *self.flip)


def start_clip(target: View) -> View:
    """Return what an image-to-video model is given of a clip: its first frame, and mid-grey in place of the others."""
    return replace(target, frames=target.frames[:1], grey_frames=len(target.frames) - 1)


def _cropped_or_padded(image: Image.Image, size: Size) -> Image.Image:
    """Take `size` pixels from the middle of an RGB image. What it lacks is filled with its mirror image."""
    missing = (max(0, wanted - side) for wanted, side in zip(size, image.size, strict=True))
    columns, rows = ((count // 2, count - count // 2) for count in missing)
    image = Image.fromarray(np.pad(np.asarray(image), (rows, columns, (0, 0)), mode="reflect"))
    width, height = size
    left = (image.width - width) // 2
    top = (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


@dataclass(frozen=True)
class Prompt:
    """Text, and the pictures that an edit model's text encoder reads with it."""

    text: str
    pictures: tuple[View, ...] = ()


@dataclass(frozen=True)
class Controls:
    """The two ways in which control pictures reach the transformer."""

    for_vae: tuple[View, ...] = ()
    for_text: tuple[View, ...] = ()


def control_views(
    model: Model, options: ModelOptions, pictures: Sequence[Picture], size: Size, flip: tuple[bool, bool]
) -> Controls:
    """Describe how to prepare the control pictures of a target that has this size and flip."""
    control_flip = flip if model.has_aligned_controls else (False, False)
    for_vae = []
    for_text = []
    match_target = options.match_target_res
    for picture in pictures:
        vae_size, text_size = control_sizes(model, picture.size, size, match_target, len(pictures))
        scaled = capped_size(model, picture.size, match_target, len(pictures))
        aligned = is_aligned(model, picture.size, size, match_target)
        view = functools.partial(View, path=picture.path, kind="control", flip=control_flip)
        for_vae.append(view(size=vae_size, cropped=aligned, scaled=scaled))
        vision = model.control_vision
        if vision:
            for_text.append(view(size=text_size, cropped=aligned and vision.area is None))
    return Controls(tuple(for_vae), tuple(for_text))


def mask_view(item: Item, size: Size, flip: tuple[bool, bool]) -> View | None:
    if item.mask is None:
        return None
    return View(path=item.mask, size=size, flip=flip, kind="alpha" if item.mask == item.path else "mask")
