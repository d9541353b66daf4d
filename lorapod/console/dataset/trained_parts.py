"""What the settings make of one item: its crops, and the windows that are cut from a clip."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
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

_Outcome = DecodedItem | BadFile | SkippedFile | None
_MOST_REMEMBERED = 2000


@dataclass(frozen=True)
class TrainedPart:
    crops: list[Size]  # the size at each resolution; the picture covers it, and is cropped in the middle
    frames: tuple[int, ...] = ()
    start: float = 0
    end: float = 0
    window: str = ""  # its key in `window_captions`, if it is one of several


class TrainedParts:
    """A clip or a mask has to be decoded whole. That is done once, in the background, so that no page waits for it."""

    def __init__(self, files: DatasetFiles) -> None:
        self._files = files
        self._pool = ThreadPoolExecutor(1)
        self._decoding = functools.lru_cache(_MOST_REMEMBERED)(self._start_decoding)

    def of(self, item: DatasetItem, model: Model, dataset: DatasetConfig) -> list[TrainedPart] | str | None:
        """Return the parts that are trained, or else the reason why there are none, or None if it is not known yet."""
        file = item.file
        if file.problem or file.size is None:
            return f"the file {file.problem}"
        if file.is_clip and model.kind != "video":
            return f"{model.title} learns from still images. To teach with clips, choose Video"
        if item.layout.keys:
            given = dataset.model_dump(exclude={"mask_path", "control_path"}) | item.layout.keys
            dataset = DatasetConfig.model_validate(given)

        def crops(size: Size) -> list[Size]:
            return [bucket_size(size, resolution, model.side_multiple) for resolution in dataset.resolution]

        if not (file.seconds or item.mask or model.starts_from_picture):
            return [TrainedPart(crops(file.size))]
        mask = self._files.path_of(item.mask) if item.mask else None
        decoding = self._decoding(self._files.path_of(file), mask, model.key, dataset.model_dump_json())
        if not decoding.done():
            return None
        outcome = decoding.result()
        if isinstance(outcome, SkippedFile):
            return outcome.reason.replace(model.key, model.title)
        if not isinstance(outcome, DecodedItem):
            problem = outcome.problem if outcome else "cannot be read: add it again"
            return f"the file {problem.replace(item.mask.key, item.mask.name) if item.mask else problem}"
        parts = (entry.item for entry in outcome.windows or [outcome])
        return [
            TrainedPart(crops(part.size), part.frames, part.start, part.end, window_of(stem_of(part.name))[1])
            for part in parts
        ]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _start_decoding(self, path: Path, mask: Path | None, model: str, dataset: str) -> Future[_Outcome]:
        candidate = Candidate(name=path.name, path=path, has_media_suffix=True, controls=[], mask=mask)
        options = DatasetConfig.model_validate_json(dataset)
        return self._pool.submit(decode_item, candidate, MODELS[model], options, Settings.from_env().limits.pixels)
