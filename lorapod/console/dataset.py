"""The dataset that the user puts together in the console. It is a copy, so edits never touch the user's own files."""

import filecmp
import itertools
import os
import shutil
import tempfile
import uuid
from pathlib import Path

from lorapod.console.dataset_scan import unpack
from lorapod.core.files import atomic_write, retry_while_in_use
from lorapod.core.redact import Redactor
from lorapod.core.unicode import replace_invalid
from lorapod.core.urls import is_link, label
from lorapod.data.items import Item
from lorapod.data.pairs import pair_folders
from lorapod.data.walk import is_litter, plain_name, stem_of
from lorapod.run_state.fingerprint import digest
from lorapod.sources.archives import is_archive

# The two parts of a dataset, which are also the names of its subfolders.
PICTURES = "pictures"  # the folder of the files to train on
BEFORE = "before"  # the control images of an edit

_PACKED_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".rar", ".7z", ".parquet")
_CAPTION_SUFFIXES = (".txt", ".caption", ".csv", ".tsv", ".json", ".jsonl")


class ConsoleDataset:
    """A folder of images and captions.

    Its files are replaced and never written in place, so a job's snapshot can consist of hard links.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def files(self, part: str = "") -> list[Path]:
        """List the files of one part, or by default of both."""
        return _files_in(self.folder / part)

    def has_pairs(self) -> bool:
        """Return whether there are 'before' images, in their own part or in a folder beside the 'after' images."""
        return bool(self.files(BEFORE) or (self.files(PICTURES) and pair_folders(self.folder / PICTURES)))

    def source_params(self, *, with_controls: bool, snapshot: Path | None = None) -> dict[str, str]:
        """Return the params that point a request at this dataset, or at a snapshot of it."""
        root = snapshot or self.folder
        params = {"dataset_path": str(root / PICTURES)}
        if with_controls and self.files(BEFORE):
            params["control_path"] = str(root / BEFORE)
        return params

    def add(self, source: str, part: str) -> None:
        """Add all the files of a link, an archive or a folder."""
        name = "link" if is_link(source) else Path(source).name
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            if is_link(source):
                folder = unpack(source, f"The dataset ({label(source)})", Path(scratch))
            elif Path(source).is_dir():
                folder = Path(source)
            else:
                folder = unpack(source, name, Path(scratch))
            files = {file.relative_to(folder): file for file in _files_in(folder)}
            self.add_files(files, part, stem_of(name))

    def add_files(self, files: dict[Path, Path], part: str, subfolder_name: str = "more") -> None:
        """Copy files into a part. `files` maps each file's name in the dataset to its present path.

        If one of the names is taken, all the files go into a numbered subfolder, so that images stay with their
        captions. Captions that come without new images replace the old ones instead.
        """
        numbered_subfolders = (f"{subfolder_name} ({number})" for number in itertools.count(2))
        for subfolder in itertools.chain([""], numbered_subfolders):
            root = self.folder / part / subfolder
            new_names = [name for name, file in files.items() if not _has_same_content(file, root / name)]
            has_new_pictures = not all(_is_caption_file(name) for name in new_names)
            is_a_name_taken = any((root / name).exists() for name in new_names)
            if not (has_new_pictures and is_a_name_taken):
                break
        for name in new_names:
            _copy_atomically(files[name], root / name)

    def set_caption(self, item: Item, caption: str) -> None:
        """Write a caption to a file such as `cat.png.txt`, which takes priority over the item's other captions."""
        caption = Redactor().caption(caption.strip())
        if item.caption_file and not caption:
            # A blank file has no priority, so the old caption has to be emptied too.
            atomic_write(self.folder / PICTURES / item.caption_file, b"")
        named = item.path.with_name(item.name.rpartition("/")[2]) if item.video else item.path
        atomic_write(_own_caption_file(named), replace_invalid(caption).encode())

    def remove(self, name: str, item: Item | None) -> None:
        """Remove a file, with the captions and controls that no other image uses.

        `name` is the file's name in the dataset's report. `item` is None for a file that cannot be trained.
        """
        all_files = self.files()
        paths = [item.path] if item else self._find(name, all_files)
        controls = [control.path for control in item.controls] if item else []
        for path in paths:
            same_stem = [file for file in all_files if file.parent == path.parent and stem_of(file.name) == path.stem]
            is_stem_shared = any(file != path and not _is_caption_file(file) for file in same_stem)
            unwanted = [path, _own_caption_file(path)]
            if not is_stem_shared:
                unwanted += same_stem + controls
            for file in unwanted:
                file.unlink(missing_ok=True)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def snapshot(self, snapshots_folder: Path) -> Path:
        """Make a copy for a job, which later edits leave alone. The same files always give the same folder."""
        stats = {path.relative_to(self.folder): path.stat() for path in self.files()}
        versions = [(str(name), stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
        snapshot = snapshots_folder / digest(versions)[:16]
        if not snapshot.exists():
            partial = snapshots_folder / f".{uuid.uuid4().hex}"
            partial.mkdir(parents=True)
            for name in stats:
                _copy_atomically(self.folder / name, partial / name, may_link=True)
            retry_while_in_use(lambda: partial.rename(snapshot))
        return snapshot

    def _find(self, name: str, files: list[Path]) -> list[Path]:
        """Find the image with this exact name, or else every file whose path ends in the name."""
        relative_paths = {file: plain_name(f"/{file.relative_to(self.folder).as_posix()}") for file in files}
        exact_matches = [file for file in files if relative_paths[file] == f"/{PICTURES}/{name}"]
        return exact_matches or [file for file in files if relative_paths[file].endswith(f"/{name}")]


def is_packed(path: Path) -> bool:
    """Return whether an uploaded file holds other files, going by its name or its content."""
    return path.suffix.lower() in _PACKED_SUFFIXES or is_archive(path)


def _files_in(folder: Path) -> list[Path]:
    files = []
    for path in folder.rglob("*"):
        is_hidden = any(is_litter(name) for name in path.relative_to(folder).parts)
        if not is_hidden and path.is_file():
            files.append(path)
    return sorted(files)


def _is_caption_file(path: Path) -> bool:
    return path.suffix.lower() in _CAPTION_SUFFIXES


def _own_caption_file(picture: Path) -> Path:
    return picture.with_name(f"{picture.name}.txt")


def _has_same_content(source: Path, destination: Path) -> bool:
    return destination.is_file() and filecmp.cmp(source, destination, shallow=False)


def _copy_atomically(source: Path, destination: Path, *, may_link: bool = False) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_name(f".{uuid.uuid4().hex}.partial")
    if may_link:
        try:
            os.link(source, partial)
        except OSError:  # not every file system has hard links
            shutil.copyfile(source, partial)
    else:
        shutil.copyfile(source, partial)
    retry_while_in_use(lambda: partial.replace(destination))
