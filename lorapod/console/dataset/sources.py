"""From what the user gives, which is files, archives, a link or an earlier job, to folders that are read."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from lorapod.client.sync import wait
from lorapod.config.concepts import dataset_entries
from lorapod.console.dataset.file_store import DatasetFiles
from lorapod.console.dataset.reading import CAPTION_SUFFIXES, ReadUpload, UploadReader
from lorapod.console.dataset.record import FIRST_CONCEPT, DatasetConcept, Role
from lorapod.console.dataset.report import FileFate, ReportLine
from lorapod.console.dataset.snapshots import concept_name
from lorapod.core.errors import JobError
from lorapod.core.limits import DatasetBudget
from lorapod.core.settings import Settings
from lorapod.core.urls import is_link, label
from lorapod.core.validation import as_list
from lorapod.data.captions.caption_files import CaptionReader
from lorapod.data.layout.dataset_toml import is_toml_file
from lorapod.data.layout.subset import LAYOUT_KEYS
from lorapod.data.listing import list_folder
from lorapod.data.walk import plain_name, stem_of
from lorapod.data.windows import window_of
from lorapod.preflight.dataset import fetch_sources
from lorapod.sources import inline
from lorapod.sources.archives import is_archive
from lorapod.sources.folder import BudgetedFolder, SourceError

# Office files and many others are zips too, so the content decides only for a file that has no suffix.
_PACKED_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".rar", ".7z", ".parquet")
_LOST_KEYS = LAYOUT_KEYS - {"is_reg", "num_repeats", "default_caption"}  # A concept has no place for these.


class SourceReader:
    """Reads sources by way of a scratch folder, which the caller removes."""

    def __init__(self, files: DatasetFiles, scratch: Path, role: Role = "picture", *, for_edit: bool = False) -> None:
        self._files = files
        self._scratch = scratch
        self._role = role
        self._for_edit = for_edit

    def read_files(self, files: Iterable[tuple[str, IO[bytes]]], concept: str) -> list[ReadUpload]:
        """Read each archive on its own, and then all other files together."""
        loose = ReadUpload(concept)
        folder = self._new_folder()
        uploads = []
        for name, content in files:
            try:
                path = folder.prepare_path(name)
                if path is None:  # a system file
                    continue
                if path.exists():
                    raise SourceError("has the name of another file in this upload. Add it on its own")
                folder.write(name, content)
            except SourceError as error:
                loose.report.say(plain_name(name), FileFate.LEFT_OUT, f"the upload {error}")
                continue
            if path.suffix.lower() in _PACKED_SUFFIXES or (not path.suffix and is_archive(path)):
                archive = shutil.move(path, self._new_folder().root / path.name)
                uploads.append(self.read_source(str(archive), plain_name(name), concept))
        self._read_folder(folder.root, loose, "The upload")
        return [*uploads, loose]

    def read_source(self, source: str, title: str, concept: str) -> ReadUpload:
        """Read a link, an archive or a folder, which messages call `title`."""
        upload = ReadUpload(concept)
        try:
            self._read_folder(self._fetch(source, title), upload, title)
        except JobError as error:
            upload.report.lines.append(ReportLine(title, FileFate.LEFT_OUT, str(error)))
        if not (upload.items or upload.loose or upload.report.lines):
            upload.report.say(title, FileFate.LEFT_OUT, "there are no pictures or captions in it")
        return upload

    def read_job(
        self, params: Mapping[str, Any], cwd: Path | None, captions_folder: Path | None
    ) -> list[tuple[DatasetConcept, ReadUpload]]:
        """Read each of a job's datasets as a concept. Raise JobError if one of them cannot be read."""
        # The job's own default caption is one of the settings, and belongs to no concept.
        given = {key: value for key, value in params.items() if value is not None and key != "default_caption"}
        if "datasets" in given:
            given["datasets"] = [
                entry if isinstance(entry, dict) else {"path": entry} for entry in as_list(given["datasets"])
            ]
        entries = dataset_entries(given, has_inline_files="dataset_files" in given)
        if "dataset_files" in given:
            folder = self._new_folder()
            inline.write_files(given["dataset_files"], folder)
            entries[0]["folder_path"] = str(folder.root)
        concepts = []
        for number, entry in enumerate(entries, 1):
            given_name = concept_name(Path(entry.get("folder_path") or ""))
            concept = DatasetConcept(
                name=given_name or entry.get("trigger_word") or (f"Concept {number}" if number > 1 else "Main"),
                trigger_word=entry.get("trigger_word") or "",
                default_caption=entry.get("default_caption") or "",
                repeats=entry.get("num_repeats"),
                is_reg=bool(entry.get("is_reg")),
            )
            upload = self._read_entry(entry, cwd, concept.id)
            if captions_folder:
                own_folder = captions_folder / str(number)
                _add_generated_captions(upload, own_folder if own_folder.is_dir() else captions_folder)
            if 1 < number <= len(as_list(given.get("config", {}).get("datasets", []))) and entry.keys() & _LOST_KEYS:
                lost = ", ".join(sorted(entry.keys() & _LOST_KEYS))
                upload.report.notes.append(f"{concept.name} had settings of its own, which are not kept: {lost}.")
            concepts.append((concept, upload))
        return concepts

    def read_format_1(self, pictures: Path, before: Path) -> ReadUpload:
        """Read the two folders in which the console once kept its dataset. Either may be missing."""
        upload = ReadUpload(FIRST_CONCEPT)
        pictures.mkdir(exist_ok=True)
        self._read_folder(pictures, upload, "The dataset", [before] if any(before.glob("*")) else [])
        return upload

    def _read_entry(self, entry: Mapping[str, Any], cwd: Path | None, concept: str) -> ReadUpload:
        if not entry.get("folder_path"):
            raise JobError("dataset", "This job's record does not say where its pictures are. Add them again.")
        numbered = [entry[key] for key in (f"control_path_{number}" for number in (1, 2, 3)) if entry.get(key)]
        controls = [self._job_folder(source, cwd) for source in numbered or as_list(entry.get("control_path") or [])]
        masks = self._job_folder(entry["mask_path"], cwd) if entry.get("mask_path") else None
        upload = ReadUpload(concept)
        reader = UploadReader(self._files, upload, for_edit=self._for_edit)
        reader.read_pictures(self._job_folder(entry["folder_path"], cwd), controls, masks)
        if not upload.items:
            raise JobError("dataset", f"{label(entry['folder_path'])} has no pictures any more. Add them again.")
        return upload

    def _job_folder(self, source: str, cwd: Path | None) -> Path:
        if is_link(source):
            return self._fetch(source, f"The job's dataset ({label(source)})")
        path = Path(source).expanduser()
        if cwd:
            path = cwd / path
        if not (path.is_absolute() and path.exists()):
            raise JobError("dataset", f"The job's dataset, {path}, is not on this computer. Add its pictures again.")
        return path if is_toml_file(str(path)) else self._fetch(str(path), path.name)

    def _read_folder(self, root: Path, upload: ReadUpload, title: str, controls: Sequence[Path] = ()) -> None:
        reader = UploadReader(self._files, upload, for_edit=self._for_edit)
        try:
            if self._role in ("before", "mask"):
                reader.read_partners(root, self._role)
            else:
                reader.read_pictures(root, controls)
        except JobError as error:
            upload.items.clear()
            upload.loose.clear()
            detail = str(error).replace(f"{root}{os.sep}", "").replace(str(root), title)
            upload.report.lines.append(ReportLine(title, FileFate.LEFT_OUT, detail))

    def _fetch(self, source: str, title: str) -> Path:
        if not is_link(source) and Path(source).is_dir():
            return Path(source)
        return wait(fetch_sources({source: title}, self._new_folder().root, asyncio.Event()))[source]

    def _new_folder(self) -> BudgetedFolder:
        root = Path(tempfile.mkdtemp(dir=self._scratch), "files")
        return BudgetedFolder(root, DatasetBudget(Settings.from_env().limits))


def _add_generated_captions(upload: ReadUpload, folder: Path) -> None:
    if not folder.is_dir():
        return
    settings = Settings.from_env()
    listing = list_folder(settings, folder, CAPTION_SUFFIXES)
    reader = CaptionReader(listing, CAPTION_SUFFIXES, settings.limits)
    windows = {stem_of(name): window_of(stem_of(name)) for name in listing.captions}
    for index, item in enumerate(upload.items):
        of_windows = {
            start: reader.of(f"{name}.mp4")
            for name, (video, start) in windows.items()
            if start and video == stem_of(item.name)
        }
        upload.items[index] = item.changed(caption=reader.of(item.name) or item.caption, window_captions=of_windows)
