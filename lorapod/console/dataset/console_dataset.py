"""The dataset's list of items, with the uploads and edits that change it."""

import contextlib
import json
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from pydantic import ValidationError

from lorapod.client.job import Job
from lorapod.console.dataset import edits
from lorapod.console.dataset.file_store import DatasetFiles
from lorapod.console.dataset.incoming import IncomingUpload
from lorapod.console.dataset.merge import merged
from lorapod.console.dataset.reading import ReadUpload
from lorapod.console.dataset.record import FIRST_CONCEPT, DatasetConcept, DatasetItem, DatasetRecord, Role, WaitingFile
from lorapod.console.dataset.report import FileFate, UploadReport
from lorapod.console.dataset.snapshots import DatasetSnapshots, plan_snapshot
from lorapod.console.dataset.sources import SourceReader
from lorapod.console.dataset.thumbnails import DatasetThumbnails
from lorapod.console.dataset.undo import undone
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.redact import Redactor
from lorapod.core.urls import is_link, label

_MOST_UNDOS = 50


class ConsoleDataset:
    """Files are read outside the lock, so an upload never holds up an edit.

    A method that returns a string returns a token for `undo`. A refused edit raises JobError.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = DatasetFiles(folder / "files")
        self.thumbnails = DatasetThumbnails(folder / "thumbnails")
        self.record = DatasetRecord()
        self.notice = ""  # what the user must hear about how the dataset was opened
        self._record_file = folder / "items.json"
        self._scratch = folder / "uploads"
        self._snapshots = DatasetSnapshots(folder.parent / "datasets", self.files)
        self._lock = threading.RLock()
        self._undos: dict[str, tuple[DatasetRecord, DatasetRecord]] = {}
        self._open()

    @property
    def link(self) -> str | None:
        """The link that the whole dataset came from, without its secrets, until the dataset is edited."""
        return self.record.link

    def is_empty(self) -> bool:
        return not self.record.items

    def has_pairs(self) -> bool:
        return any(item.controls for item in self.record.items)

    def has_clips(self) -> bool:
        return any(item.file.is_clip for item in self.record.items)

    def item(self, item_id: str) -> DatasetItem:
        return edits.find_item(self.record, item_id)

    def source_params(self, *, with_controls: bool) -> dict[str, Any]:
        """Return the params that point a request at a snapshot of the dataset as it is now."""
        return self._snapshots.params_for(plan_snapshot(self.record, with_controls=with_controls))

    def snapshot(self, *, with_controls: bool) -> tuple[dict[str, Any], list[dict[str, str]]]:
        """Return those params, and for each of their datasets the items' ids by the names that a job sees."""
        plan = plan_snapshot(self.record, with_controls=with_controls)
        return self._snapshots.params_for(plan), plan.item_ids

    def remove_unused_snapshots(self, jobs: Iterable[Job]) -> None:
        """Remove the snapshots that none of these jobs needs. They must be all of the user's jobs."""
        self._snapshots.remove_unused([job.request.get("params") or {} for job in jobs])

    def incoming(self, upload_id: str) -> IncomingUpload:
        return IncomingUpload(self._scratch / upload_id)

    def add_files(
        self,
        files: Iterable[tuple[str, IO[bytes]]],
        concept: str = FIRST_CONCEPT,
        role: Role = "picture",
        *,
        for_edit: bool = False,
    ) -> UploadReport:
        """Add files and archives, each under its relative path. With `for_edit`, more namings count as pairs."""
        with self._reader(role, for_edit=for_edit) as reader:
            return self._merge(reader.read_files(files, concept))

    def add_link(
        self, link: str, concept: str = FIRST_CONCEPT, role: Role = "picture", *, for_edit: bool = False
    ) -> UploadReport:
        link = link.strip()
        if not is_link(link):
            raise JobError("dataset", "That is not a link. A link starts with https://, s3:// or hf://.")
        with self._reader(role, for_edit=for_edit) as reader:
            upload = reader.read_source(link, f"The link ({label(link)})", concept)
        return self._merge([upload], Redactor().caption(link))

    def replace_with(
        self, params: Mapping[str, Any], cwd: Path | str | None, captions_folder: Path | None
    ) -> UploadReport:
        """Put a job's datasets in place of this one. Raise JobError, and change nothing, if they cannot be read."""
        with self._reader() as reader:
            found = reader.read_job(params, Path(cwd) if cwd else None, captions_folder)
        report = UploadReport()
        concepts: tuple[DatasetConcept, ...] = ()
        items: tuple[DatasetItem, ...] = ()
        waiting: tuple[WaitingFile, ...] = ()
        for concept, upload in found:
            part = merged(DatasetRecord(concepts=(concept,)), upload, self.files, report)
            concepts += part.concepts
            items += part.items
            waiting += part.waiting
        source = params.get("dataset_path")
        is_one_link = isinstance(source, str) and is_link(source) and len(found) == 1 and not params.get("control_path")
        link = Redactor().caption(str(source)) if is_one_link else None
        report.undo = self._change(lambda _: DatasetRecord(items=items, concepts=concepts, waiting=waiting), link)
        return report

    def set_caption(self, item_id: str, caption: str, *, window: str = "", only_if_empty: bool = False) -> DatasetItem:
        """Save the caption of an item, or of one window of a clip, and return the item as it is now."""
        with self._lock:
            record = edits.with_caption(self.record, item_id, caption, window, only_if_empty=only_if_empty)
            if record != self.record:
                self._save(record.changed(link=None))
            return self.item(item_id)

    def remove(self, ids: Collection[str]) -> str:
        """Remove items or waiting files."""
        return self._change(lambda record: edits.without(record, ids))

    def clear(self) -> str:
        return self._change(lambda _: DatasetRecord())

    def move(self, item_ids: Collection[str], concept: str) -> str:
        return self._change(lambda record: edits.moved(record, item_ids, concept))

    def use_waiting(self, waiting_id: str, item_id: str) -> str:
        """Give a waiting 'before' image or mask to an item, in place of its own."""
        return self._change(lambda record: edits.with_partner(record, waiting_id, item_id))

    def save_concept(self, concept: DatasetConcept) -> None:
        """Add a concept, or change the one that has its id."""
        with self._lock:
            self._save(edits.with_concept(self.record, concept).changed(link=None))

    def remove_concept(self, concept: str) -> str:
        """Remove a concept with its items."""
        return self._change(lambda record: edits.without_concept(record, concept))

    def undo(self, token: str) -> None:
        with self._lock:
            if token not in self._undos:
                raise JobError("dataset", "That can no longer be undone.")
            self._save(undone(self.record, *self._undos[token]))
            del self._undos[token]

    def _merge(self, uploads: list[ReadUpload], link: str | None = None) -> UploadReport:
        report = UploadReport()
        with self._lock:
            record = self.record
            for upload in uploads:
                record = merged(record, upload, self.files, report)
            if record != self.record:
                report.undo = self._change(lambda _: record, link if self.is_empty() else None)
        if not report.lines:
            report.notes.append("There were no pictures or captions to add.")
        return report

    def _change(self, change: Callable[[DatasetRecord], DatasetRecord], link: str | None = None) -> str:
        token = uuid.uuid4().hex
        with self._lock:
            before = self.record
            self._save(change(before).changed(link=link))
            self._undos[token] = before, self.record
            if len(self._undos) > _MOST_UNDOS:
                del self._undos[next(iter(self._undos))]
        return token

    def _save(self, record: DatasetRecord) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            atomic_write(self._record_file, record.model_dump_json().encode(), durable=True)
        except OSError as error:
            raise _not_saved(error) from None
        self.record = record

    @contextlib.contextmanager
    def _reader(self, role: Role = "picture", *, for_edit: bool = False) -> Iterator[SourceReader]:
        try:
            self._scratch.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
                yield SourceReader(self.files, Path(scratch), role, for_edit=for_edit)
        except OSError as error:
            raise _not_saved(error) from None

    def _open(self) -> None:
        """Read the record. Nothing can be undone yet, so this is when unused files are removed."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        try:
            self.record = DatasetRecord.model_validate_json(self._record_file.read_bytes())
        except (FileNotFoundError, ValidationError) as error:
            if (self.folder / "pictures").is_dir() or (self.folder / "before").is_dir():
                self._open_format_1()
            elif isinstance(error, ValidationError) or any(self.files.folder.glob("*")):
                self._set_aside()
        else:
            self.files.keep_only(self.record.file_keys())
        self.thumbnails.keep_only(self.record.file_keys())

    def _open_format_1(self) -> None:
        """Read the two folders of format 1. They stay until the record is written, so a crash loses nothing."""
        pictures = self.folder / "pictures"
        before = self.folder / "before"
        with self._reader() as reader:
            upload = reader.read_format_1(pictures, before)
        report = self._merge([upload], _link_in(self.folder.parent / "desk.json"))
        if report.having(FileFate.LEFT_OUT):
            kept = self._keep(pictures, before)
            self.notice = f"Some files of your earlier dataset cannot be trained. All of it is kept in {kept}."
        for folder in (pictures, before):
            shutil.rmtree(folder, ignore_errors=True)

    def _set_aside(self) -> None:
        kept = self._keep(self.files.folder, self._record_file)
        self.notice = f"The list of your pictures could not be read. It is kept in {kept}, with all the pictures."

    def _keep(self, *paths: Path) -> Path:
        kept = Path(tempfile.mkdtemp(prefix="kept-", dir=self.folder))
        for path in filter(Path.exists, paths):
            path.rename(kept / path.name)
        return kept


def _link_in(state_file: Path) -> str | None:
    """Return the dataset's link, which format 1 kept with the settings."""
    try:
        link = json.loads(state_file.read_bytes())["link"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return Redactor().caption(link) if isinstance(link, str) else None


def _not_saved(error: OSError) -> JobError:
    return JobError("dataset", f"The change could not be saved ({error.strerror}). Check the disk, and try again.")
