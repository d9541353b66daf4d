"""What the settings make of one item: its crops, and the windows that are cut from a clip."""

import functools
from dataclasses import dataclass
from pathlib import Path

from lorapod.config.schema import DatasetConfig
from lorapod.console.dataset.file_store import DatasetFiles
from lorapod.console.dataset.record import DatasetItem
from lorapod.core.settings import Settings
from lorapod.data.decode import BadFile, Candidate, DecodedItem, SkippedFile, decode_item
from lorapod.data.walk import stem_of
from lorapod.data.windows import window_of
from lorapod.models import MODELS, Model
from lorapod.models.sizes import Size, bucket_size


@dataclass(frozen=True)
class TrainedPart:
    crops: list[Size]  # the size at each resolution; the picture covers it, and is cropped in the middle
    frames: tuple[int, ...] = ()
    start: float = 0
    end: float = 0
    window: str = ""  # its key in `window_captions`, if it is one of several


def trained_parts(
    files: DatasetFiles, item: DatasetItem, model: Model, dataset: DatasetConfig
) -> list[TrainedPart] | str:
    """Return the parts that are trained, or else the reason why there are none. A plain picture is not read."""
    file = item.file
    if file.problem or file.size is None:
        return f"the file {file.problem}"
    no_paths = {"folder_path", "mask_path", "control_path"}
    given = dataset.model_dump(exclude=no_paths) | item.layout.keys | {"folder_path": "unused"}
    dataset = DatasetConfig.model_validate(given)

    def crops(size: Size) -> list[Size]:
        return [bucket_size(size, resolution, model.side_multiple) for resolution in dataset.resolution]

    if not (file.seconds or item.mask or model.starts_from_picture):
        return [TrainedPart(crops(file.size))]
    mask = files.path_of(item.mask) if item.mask else None
    outcome = _decoded(files.path_of(file), mask, model.key, dataset.model_dump_json())
    if isinstance(outcome, SkippedFile):
        return outcome.reason
    if not isinstance(outcome, DecodedItem):
        problem = outcome.problem if outcome else "cannot be read: add it again"
        return f"the file {problem.replace(item.mask.key, item.mask.name) if item.mask else problem}"
    parts = (entry.item for entry in outcome.windows or [outcome])
    return [
        TrainedPart(crops(part.size), part.frames, part.start, part.end, window_of(stem_of(part.name))[1])
        for part in parts
    ]


@functools.lru_cache(maxsize=2000)
def _decoded(path: Path, mask: Path | None, model: str, dataset: str) -> DecodedItem | BadFile | SkippedFile | None:
    candidate = Candidate(name=path.name, path=path, has_media_suffix=True, controls=[], mask=mask)
    options = DatasetConfig.model_validate_json(dataset)
    return decode_item(candidate, MODELS[model], options, Settings.from_env().limits.pixels)
