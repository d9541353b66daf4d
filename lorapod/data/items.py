"""A checked dataset. The worker hands it to the trainer as it is, so what is reported is what is trained."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from lorapod.config.schema import DatasetConfig
from lorapod.data.origin import SubsetOrigin
from lorapod.models import Model
from lorapod.models.sizes import Size, bucket_size


@dataclass(frozen=True, slots=True)
class Picture:
    path: Path
    size: Size  # upright, before resizing
    name: str = ""  # relative to the dataset's root, or else starting with its own folder


@dataclass(frozen=True, kw_only=True, slots=True)
class Item:
    name: str  # relative to the dataset's root, as `plain_name` spells it
    path: Path
    size: Size
    frames: tuple[int, ...] = ()  # those taken from a clip; none for a picture
    source_frames: tuple[int, ...] = ()  # in a client's copy of a clip: the indexes that they have in the original
    start: float = 0  # where the frames lie in the user's video, in seconds
    end: float = 0
    video: str | None = None  # for a window that was cut from a longer video: that file's name
    caption: str = ""  # its own, with secrets masked, and before default_caption and the trigger word
    caption_file: str | None = None  # relative to the root, if the caption came from a file of its own
    folder_caption: str = ""  # from a folder such as `10_ohwx woman`, if it has no caption and no default_caption
    controls: tuple[Picture, ...] = ()
    mask: Path | None = None  # its own path means its alpha channel
    repeats: int = 1
    held_out: bool = False  # for validation, and never trained on

    @property
    def original_frames(self) -> tuple[int, ...]:
        """The frames' indexes in the user's own file. A job is known by these, wherever it runs."""
        return self.source_frames or self.frames


@dataclass(frozen=True, kw_only=True)
class ScannedDataset:
    settings: DatasetConfig
    source: int = 0  # its place among the request's datasets, which the subsets of one source share
    origin: SubsetOrigin = field(default_factory=SubsetOrigin)
    items: list[Item]
    skipped: list[dict[str, str]]
    warnings: list[str]
    missing_files: frozenset[str] = frozenset()  # those of `skipped` that a metadata table names, but are not there
    # These two are by item name, and only a fresh scan has them.
    thumbnail_hashes: Mapping[str, Sequence[bytes]] = field(default_factory=dict)
    notes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # The captions that held a secret, as they were written, by the item's name and its masked caption.
    unmasked_captions: Mapping[tuple[str, str], str] = field(default_factory=dict, repr=False)

    @property
    def has_pairs(self) -> bool:
        """Whether the items have control images. In one dataset, either all of them have or none has."""
        return any(item.controls for item in self.items)

    def caption_of(self, item: Item) -> str:
        return item.caption or self.settings.default_caption or item.folder_caption

    def caption_as_written(self, item: Item) -> str:
        """Return an item's caption with any secret still in it. It is only for hashing into the fingerprint.

        Workers know different secrets, and must all recognise the job.
        """
        return self.unmasked_captions.get((item.name, item.caption)) or self.caption_of(item)

    def buckets_of(self, item: Item, model: Model) -> list[Size]:
        return [bucket_size(item.size, resolution, model.side_multiple) for resolution in self.settings.resolution]


def is_scorable(datasets: Sequence[ScannedDataset]) -> bool:
    """Tell whether the subject is shown by still pictures alone. Likeness says nothing about an edit or a motion."""
    subjects = (dataset for dataset in datasets if not dataset.settings.is_reg)
    return not any(item.frames or item.controls for dataset in subjects for item in dataset.items)


_ITEMS = TypeAdapter(list[Item])


def dump_items(items: list[Item]) -> bytes:
    # Through json, which unlike pydantic keeps paths that are not valid Unicode.
    return json.dumps(_ITEMS.dump_python(items), default=str).encode()


def load_items(data: bytes) -> list[Item]:
    return _ITEMS.validate_python(json.loads(data))
