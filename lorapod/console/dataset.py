"""The dataset that is being put together: the console's own copy of it, which it may edit."""

import filecmp
import itertools
import os
import shutil
import tempfile
import uuid
from pathlib import Path

from lorapod.console.dataset_scan import unpack
from lorapod.core.files import atomic_write
from lorapod.core.urls import is_link, label
from lorapod.data.items import Item
from lorapod.data.walk import is_litter, stem_of
from lorapod.run_state.fingerprint import digest
from lorapod.sources.archives import is_archive

PICTURES, BEFORE = "pictures", "before"
_PACKED = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".rar", ".7z", ".parquet")
_TEXTS = (".txt", ".caption", ".csv", ".tsv", ".jsonl")


class ConsoleDataset:
    """A file in it is replaced and never rewritten, so that a job's copy can be hard links."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def files(self, part: str = "") -> list[Path]:
        return _files_in(self.folder / part)

    def sources(self, *, with_before: bool, root: Path | None = None) -> dict[str, str]:
        """As params."""
        root = root or self.folder
        controls = {"control_path": str(root / BEFORE)} if with_before and self.files(BEFORE) else {}
        return {"dataset_path": str(root / PICTURES)} | controls

    def add(self, source: str, part: str) -> None:
        """A link, an archive or a folder."""
        path, name = Path(source), "link" if is_link(source) else Path(source).name
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            title = f"The dataset ({label(source)})" if is_link(source) else name
            folder = path if not is_link(source) and path.is_dir() else unpack(source, title, Path(scratch))
            self.add_files({file.relative_to(folder): file for file in _files_in(folder)}, part, stem_of(name))

    def add_files(self, files: dict[Path, Path], part: str, name: str = "more") -> None:
        """By their new names. If one is taken they all go in a subfolder, so that pictures stay with their
        captions. Captions that come without new pictures replace the old ones."""
        subfolders = itertools.chain([""], (f"{name} ({number})" for number in itertools.count(2)))
        for root in (self.folder / part / subfolder for subfolder in subfolders):
            new = [key for key, file in files.items() if not _is_there(file, root / key)]
            has_pictures = any(key.suffix.lower() not in _TEXTS for key in new)
            if not (has_pictures and any((root / key).exists() for key in new)):
                break
        for key in new:
            _put(files[key], root / key)

    def set_caption(self, item: Item, caption: str) -> None:
        """A file with the picture's whole name comes before any other, unless it is blank."""
        root = self.folder / PICTURES
        if item.caption_file and not caption.strip():
            atomic_write(root / item.caption_file, b"")
        atomic_write(item.path.with_name(f"{item.path.name}.txt"), caption.strip().encode(errors="replace"))

    def remove(self, name: str, item: Item | None) -> None:
        """With the captions and controls that are its alone. `name` is as the dataset's report has it."""
        every = self.files()
        relative = {path: f"/{path.relative_to(self.folder)}" for path in every}
        found = [path for path in every if relative[path] == f"/{PICTURES}/{name}"]
        for path in [item.path] if item else found or [path for path in every if relative[path].endswith(f"/{name}")]:
            kin = [other for other in every if other.parent == path.parent and stem_of(other.name) == path.stem]
            is_alone = all(other == path or other.suffix.lower() in _TEXTS for other in kin)
            controls = [control.path for control in item.controls] if item else []
            for each in [path, path.with_name(f"{path.name}.txt"), *([*kin, *controls] if is_alone else [])]:
                each.unlink(missing_ok=True)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def frozen(self, shelf: Path) -> Path:
        """A copy for a job, which later edits leave alone. The same files give the same folder."""
        files = {path.relative_to(self.folder): path.stat() for path in self.files()}
        copy = shelf / digest([(str(name), each.st_size, each.st_mtime_ns) for name, each in files.items()])[:16]
        if not copy.exists():
            (partial := shelf / f".{uuid.uuid4().hex}").mkdir(parents=True)
            for name in files:
                _put(self.folder / name, partial / name, is_ours=True)
            partial.rename(copy)
        return copy


def is_packed(path: Path) -> bool:
    return path.suffix.lower() in _PACKED or is_archive(path)


def _files_in(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if not any(map(is_litter, path.relative_to(folder).parts)))
    return sorted(filter(Path.is_file, found))


def _is_there(new: Path, place: Path) -> bool:
    return place.is_file() and filecmp.cmp(new, place, shallow=False)


def _put(source: Path, place: Path, *, is_ours: bool = False) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    partial = place.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        os.link(source, partial) if is_ours else shutil.copyfile(source, partial)
    except OSError:
        shutil.copyfile(source, partial)
    partial.replace(place)
