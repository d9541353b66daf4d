"""What the console stores about its dataset. All values are immutable, so a reader needs no lock."""

import uuid
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from lorapod.data.media import images
from lorapod.data.origin import SubsetOrigin

Role = Literal["picture", "before", "mask", "caption"]
FIRST_CONCEPT = "main"
MOST_REPEATS = 10_000
FILE_KEY = r"^[0-9a-f]{64}(\.\w+)?$"  # the hash of a file's content, and its suffix


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)

    def changed(self, **values: Any) -> Self:
        return self.model_copy(update=values)


class ListEntry(_Frozen):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:16])


class DatasetFile(_Frozen):
    """A stored file, with what was measured when it came."""

    name: str  # as the user knows it, with its folders
    key: Annotated[str, Field(pattern=FILE_KEY)]
    size: tuple[int, int] | None = None
    seconds: float = 0  # of a clip or an animation
    flaw: str = ""  # a sentence; such a picture is still trained
    problem: str = ""  # why it cannot be trained; it finishes the sentence "<file> ..."

    @property
    def digest(self) -> str:
        return self.key[:64]

    @property
    def suffix(self) -> str:
        return self.key[64:]

    @property
    def is_clip(self) -> bool:
        return bool(self.seconds) and self.suffix not in images.SUFFIXES


class DatasetItem(ListEntry):
    file: DatasetFile
    concept: str = FIRST_CONCEPT
    caption: str = ""
    uploaded_caption: str = ""  # the last one that came with its picture, which must not undo an edit by coming again
    window_captions: dict[str, str] = {}  # by the window's start, as in "@01m12.50s"
    controls: tuple[DatasetFile, ...] = ()
    mask: DatasetFile | None = None
    layout: SubsetOrigin = SubsetOrigin()  # what a .toml or a kohya folder says about it

    @property
    def name(self) -> str:
        return self.file.name


class DatasetConcept(ListEntry):
    name: str
    trigger_word: str = ""
    default_caption: str = ""
    repeats: Annotated[int, Field(ge=1, le=MOST_REPEATS)] | None = None  # None leaves it to the items' layout
    is_reg: bool = False


class WaitingFile(ListEntry):
    """A caption, table, 'before' image or mask whose picture has not come yet."""

    file: DatasetFile
    role: Role
    concept: str
    came_with: tuple[str, ...] = ()  # the stems of the pictures in its own upload
    used_for: tuple[str, ...] = ()  # the stems that a table has captioned already


class DatasetRecord(_Frozen):
    format: Literal[2] = 2
    items: tuple[DatasetItem, ...] = ()
    concepts: Annotated[tuple[DatasetConcept, ...], Field(min_length=1)] = (
        DatasetConcept(id=FIRST_CONCEPT, name="Main"),
    )
    waiting: tuple[WaitingFile, ...] = ()
    link: str | None = None

    def file_keys(self) -> set[str]:
        files = [file for item in self.items for file in (item.file, item.mask, *item.controls) if file]
        return {file.key for file in files} | {entry.file.key for entry in self.waiting}

    def with_item(self, item: DatasetItem) -> Self:
        """Return the record with this item in place of the one that has its id."""
        return self.changed(items=tuple(item if each.id == item.id else each for each in self.items))
