"""Which items get an automatic caption, what the caption model sees of them, and where each caption belongs."""

import collections
from pathlib import Path

from PIL import Image, ImageOps

from lorapod.config.schema import ProcessConfig
from lorapod.core.redact import Redactor
from lorapod.data.captions.caption_files import caption_suffixes
from lorapod.data.captions.caption_wording import Wording
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.media import images, video
from lorapod.data.walk import folded, stem_of

_LONGEST_SIDE = 768
_SHORTEST_SIDE = 32  # Qwen's processors refuse a narrower picture


def items_to_caption(datasets: list[ScannedDataset], mode: str | None) -> list[Item]:
    """List the items that get an automatic caption. `mode` is the request's `caption` param."""
    items = [item for dataset in datasets for item in dataset.items]
    if mode == "all":
        return items
    if mode == "missing":
        return [item for item in items if not item.caption]
    return []


def wording_of(process: ProcessConfig, dataset: ScannedDataset, item: Item, caption_for: str | None) -> Wording:
    """Choose how an item's caption is written. With no trigger word, a subject has to be named.

    kohya's layouts have their trigger word in a folder's name or in class_tokens.
    """
    if dataset.settings.is_reg:
        return Wording("plain")
    trigger = process.trigger_of(dataset.settings) or Redactor().caption(dataset.origin.subject_of(item.name))
    if caption_for == "style":
        return Wording("style", trigger)
    return Wording("subject", trigger) if trigger else Wording("plain")


def wordings_by_item(
    process: ProcessConfig, datasets: list[ScannedDataset], mode: str | None, caption_for: str | None
) -> dict[Item, Wording]:
    """Return the items that get an automatic caption, in order, each with its wording."""
    return {
        item: wording_of(process, dataset, item, caption_for)
        for dataset in datasets
        for item in items_to_caption([dataset], mode)
    }


def caption_prefixes(datasets: list[ScannedDataset]) -> list[str]:
    """Return the folder, such as "2/", that keeps each dataset's captions apart from the others', or "".

    The subsets of one source share theirs, so that it can be copied over that source.
    """
    paths = {(dataset.source, item.name, item.path) for dataset in datasets for item in dataset.items}
    has_name_twice = len(paths) > len({(source, name) for source, name, _ in paths})
    indexes = range(len(datasets)) if has_name_twice else [dataset.source for dataset in datasets]
    return [f"{index + 1}/" if any(indexes) else "" for index in indexes]


def captioned_frame(item: Item) -> int | None:
    """Return the index of a clip's middle frame, or None for a picture."""
    return item.frames[len(item.frames) // 2] if item.frames else None


def picture_to_caption(path: Path, frame: int | None) -> Image.Image:
    """Read a picture, or one frame of a clip, at the size at which the caption model sees it."""
    decoding = images.decoding if frame is None else video.decoding
    with decoding(path):
        image = images.read_image(path) if frame is None else next(video.read_frames(path, [frame]))
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    if min(image.size) < _SHORTEST_SIDE:
        return ImageOps.pad(image, (max(image.width, _SHORTEST_SIDE), max(image.height, _SHORTEST_SIDE)))
    return image


def caption_file_names(dataset: ScannedDataset) -> dict[Item, str]:
    """Name, for each item, the file that would give it a new caption and leave all other items' captions alone."""
    suffix = caption_suffixes(dataset.settings)[0]
    stem_counts = collections.Counter(folded(stem_of(item.name)) for item in dataset.items)
    reader_counts = collections.Counter(item.caption_file for item in dataset.items)
    names = {}
    for item in dataset.items:
        stem = stem_of(item.name)
        if item.caption_file and reader_counts[item.caption_file] == 1:
            names[item] = item.caption_file
        elif stem_counts[folded(stem)] == 1 and not item.caption_file:
            names[item] = stem + suffix
        else:
            names[item] = item.name + suffix
    return names
