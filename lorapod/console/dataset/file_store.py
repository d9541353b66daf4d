"""The dataset's files, by the hash of their content. They never change, so a snapshot can link to them."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path

from lorapod.config.schema import DatasetConfig
from lorapod.console.dataset.record import DatasetFile
from lorapod.core.files import atomic_path, sha256
from lorapod.data.decode import BadFile, Candidate, DecodedItem, decode_item
from lorapod.data.listing import KNOWN_SUFFIXES
from lorapod.data.media.flaws import Flaw
from lorapod.models import MODELS

# With these, both pictures and clips are read, and a clip is left whole.
_MEASURING_MODEL = "wan21_1b"
_MEASURING = DatasetConfig(folder_path="unused", num_frames=5, shrink_video_to_frames=True)
_FLAWS = {Flaw.BLURRED: "This picture looks blurred.", Flaw.BLANK: "This picture is nearly blank."}


class DatasetFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path_of(self, file: DatasetFile) -> Path:
        return self.folder / file.key

    def add(self, name: str, path: Path) -> DatasetFile:
        """Store a copy of a file."""
        suffix = path.suffix.lower() if re.fullmatch(r"\.\w{1,10}", path.suffix, re.ASCII) else ""
        file = DatasetFile(name=name, key=sha256(path) + suffix)
        if not self.path_of(file).exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomic_path(self.path_of(file)) as partial:
                shutil.copyfile(path, partial)
        return file

    def add_media(self, name: str, path: Path, most_pixels: int) -> DatasetFile | None:
        """Measure and store a picture or a clip, even a damaged one. Return None for any other file."""
        has_suffix = path.suffix.lower() in KNOWN_SUFFIXES
        candidate = Candidate(name=name, path=path, has_media_suffix=has_suffix, controls=[], mask=None)
        outcome = decode_item(candidate, MODELS[_MEASURING_MODEL], _MEASURING, most_pixels)
        if isinstance(outcome, BadFile):
            problem = outcome.problem.replace(str(path), name)  # A decoder's own error may quote the path.
            return self.add(name, path).changed(problem=problem)
        if not isinstance(outcome, DecodedItem):
            return None
        flaw = _FLAWS[outcome.flaw] if outcome.flaw else ""
        return self.add(name, path).changed(size=outcome.item.size, seconds=outcome.seconds, flaw=flaw)

    def keep_only(self, keys: Collection[str]) -> None:
        for path in self.folder.glob("*"):
            if path.name not in keys and path.is_file():
                path.unlink()
