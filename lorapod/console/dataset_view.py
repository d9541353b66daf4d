"""The Data page's tiles: each item as the settings will train it."""

from dataclasses import dataclass, field
from urllib.parse import urlencode

from lorapod.config.schema import DatasetConfig
from lorapod.console.dataset.record import DatasetFile, DatasetItem
from lorapod.console.dataset.trained_parts import TrainedPart
from lorapod.data.walk import repeats_in_folders
from lorapod.models.sizes import Size


@dataclass(frozen=True, kw_only=True)
class PartView:
    """A picture, or one trained part of a clip."""

    still: str
    shape: Size | None  # what it is cropped to, if it is trained
    facts: str = ""
    clip: str = ""  # the address of its trained frames as a video
    start_percent: float = 0
    length_percent: float = 0
    window: str = ""


@dataclass(frozen=True, kw_only=True)
class ItemView:
    item: DatasetItem
    parts: list[PartView]
    problem: str = ""  # why it is not trained
    notes: list[str] = field(default_factory=list)
    is_being_read: bool = False

    @property
    def folder_caption(self) -> str:
        """What a folder such as `10_ohwx woman`, or a .toml, makes the caption if the item has none."""
        return self.item.layout.keys.get("default_caption") or self.item.layout.subject_of(self.item.name)

    @property
    def folder_repeats(self) -> int | None:
        layout = self.item.layout
        from_folders = repeats_in_folders(self.item.name) if layout.reads_folder_names else None
        return layout.keys.get("num_repeats") or from_folders


def still_url(file: DatasetFile, frame: int = 0) -> str:
    return f"/data/files/{file.key}/still" + (f"?frame={frame}" if file.is_clip or frame else "")


def item_view(
    item: DatasetItem, trained: list[TrainedPart] | str | None, config: DatasetConfig, *, is_edit: bool
) -> ItemView:
    """Describe an item. `trained` is what `TrainedParts.of` has returned for it."""
    file = item.file
    notes = [file.flaw] if file.flaw else []
    if item.controls and not is_edit:
        notes.append("Its 'before' image is used only when you teach an edit.")
    if is_edit and not item.controls and not isinstance(trained, str):
        trained = "it has no 'before' image. Add one with the same file name"
    if isinstance(trained, list):
        return ItemView(item=item, parts=[_part_view(file, part, config) for part in trained], notes=notes)
    whole = [] if file.problem else [PartView(still=still_url(file), shape=None)]
    problem = f"Not trained: {trained.removesuffix('.')}." if trained else ""
    return ItemView(item=item, parts=whole, problem=problem, notes=notes, is_being_read=trained is None)


def _part_view(file: DatasetFile, part: TrainedPart, config: DatasetConfig) -> PartView:
    width, height = max(part.crops, key=lambda size: size[0] * size[1])
    facts = f"{width} × {height}"  # noqa: RUF001
    if not part.frames:
        return PartView(still=still_url(file), shape=(width, height), facts=facts)
    seconds = max(file.seconds, part.end)
    query = urlencode({"frames": ",".join(map(str, part.frames)), "fps": config.fps})
    return PartView(
        still=still_url(file, part.frames[0]),
        shape=(width, height),
        facts=f"{_clock(part.start)} to {_clock(part.end)} of {_clock(seconds)} · {len(part.frames)} frames · {facts}",
        clip=f"/data/files/{file.key}/clip?{query}",
        start_percent=100 * part.start / seconds,
        length_percent=100 * (part.end - part.start) / seconds,
        window=part.window,
    )


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
