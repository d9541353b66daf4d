"""A view: one file's pixels at one size, as an encoder gets them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from PIL import Image

from lorapod.core.errors import JobError
from lorapod.data import images, video
from lorapod.models.sizes import Size


@dataclass(frozen=True, kw_only=True, slots=True)
class View:
    path: Path
    size: Size
    flip: tuple[bool, bool] = (False, False)  # left-right, top-bottom
    frames: tuple[int, ...] = ()  # of a clip
    kind: Literal["target", "control", "mask", "alpha"] = "target"  # alpha: a mask from the alpha channel
    cropped: bool = True  # or else stretched, as the stock edit pipelines resize

    @property
    def is_mask(self) -> bool:
        return self.kind in ("mask", "alpha")

    def read(self) -> list[Image.Image]:
        try:
            if self.frames:
                return [self._fit(frame) for frame in video.read_frames(self.path, self.frames)]
            if self.is_mask:
                return [self._fit(images.read_mask(self.path, from_alpha=self.kind == "alpha"))]
            return [self._fit((images.read_control if self.kind == "control" else images.read_image)(self.path))]
        except images.ERRORS as error:
            raise JobError("dataset", f"{self.path} cannot be decoded ({error}): replace or remove it.") from None

    def _fit(self, image: Image.Image) -> Image.Image:
        sized = images.cover(image, self.size) if self.cropped else image.resize(self.size, Image.Resampling.LANCZOS)
        return images.flipped(sized, *self.flip)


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
