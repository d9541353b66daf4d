"""The report's dataset: items as the trainer crops and captions them."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image, ImageOps

from lorapod.config.schema import ProcessConfig
from lorapod.data.captions.trained_captions import final_caption
from lorapod.data.items import Item, Picture, ScannedDataset
from lorapod.data.media import images, video
from lorapod.models import Model
from lorapod.models.sizes import Size, is_aligned
from lorapod.report.sample_grid import spread
from lorapod.report.summary import TrainingSummary
from lorapod.report.thumbnails import Thumbnail

MAX_TILES = 60
_SIDE = 288
_SMALL_SIDE = 128


@dataclass(frozen=True, kw_only=True)
class Tile:
    name: str
    caption: str
    size: Size  # of its largest bucket
    tags: list[str]
    picture: Thumbnail
    beside: dict[str, Thumbnail]  # its controls and its mask, by label


def tiles_of(trained: TrainingSummary, datasets: list[ScannedDataset]) -> list[Tile]:
    """Choose the items to show. If there are too many, each dataset and its held-out items get a share."""
    groups = [
        [(dataset, item) for item in dataset.items if item.held_out == held_out]
        for dataset in datasets
        for held_out in (False, True)
    ]
    room = MAX_TILES
    # The smallest group comes first, so that what it leaves of its share goes to the others.
    for done, group in enumerate(sorted(groups, key=len)):
        group[:] = spread(group, room // (len(groups) - done))
        room -= len(group)
    tiles = [tile_of(trained.model, trained.process, dataset, item) for group in groups for dataset, item in group]
    return [replace(tile, name=trained.text(tile.name), caption=trained.text(tile.caption)) for tile in tiles]


def tile_of(model: Model, process: ProcessConfig, dataset: ScannedDataset, item: Item) -> Tile:
    settings = dataset.settings
    size = max(dataset.buckets_of(item, model), key=lambda size: size[0] * size[1])
    repeats = item.repeats * settings.num_repeats
    tags = {
        "held out": item.held_out,
        "regularisation": settings.is_reg,
        f"{len(item.frames)} frames": item.frames,
        f"{repeats} repeats": repeats > 1 and not item.held_out,
    }
    match_target = process.model.model_kwargs.match_target_res

    def crop_of(control: Picture) -> Size | None:
        """Return None for a control that the model sees whole."""
        return size if is_aligned(model, control.size, size, match_target) else None

    beside = {
        f"control {number}": Thumbnail(functools.partial(_control, control.path, crop_of(control)), _SMALL_SIDE)
        for number, control in enumerate(item.controls, 1)
    }
    if item.mask:
        read = functools.partial(_mask, item.mask, size, from_alpha=item.mask == item.path, invert=settings.invert_mask)
        beside["mask"] = Thumbnail(read, _SMALL_SIDE)
    return Tile(
        name=item.name,
        caption=final_caption(model, process, dataset, item),
        size=size,
        tags=[tag for tag, applies in tags.items() if applies],
        picture=Thumbnail(functools.partial(_target, item, size), _SIDE),
        beside=beside,
    )


def _target(item: Item, size: Size) -> list[Image.Image]:
    """Read a picture, or a clip's first trained frame, cropped to `size`."""
    if item.frames:
        with video.decoding(item.path):
            return [images.cover(frame, size) for frame in video.read_frames(item.path, item.frames[:1])]
    enough = (_SIDE, _SIDE)
    with images.decoding(item.path, enough=enough):
        return [images.cover(images.read_image(item.path, enough=enough), size)]


def _control(path: Path, crop: Size | None) -> list[Image.Image]:
    if crop is None:
        return [images.read_small_control(path, _SMALL_SIDE)]
    with images.decoding(path):
        return [images.cover(images.read_control(path), crop)]


def _mask(path: Path, size: Size, *, from_alpha: bool, invert: bool) -> list[Image.Image]:
    with images.decoding(path):
        mask = images.cover(images.read_mask(path, from_alpha=from_alpha), size)
    return [ImageOps.invert(mask) if invert else mask]
