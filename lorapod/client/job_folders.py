"""The folders in LORAPOD_HOME/jobs/ and generations/, which several processes share.

Ending a job's bill must not depend on them. A process that is suspended may hold a folder's lock for ever, and the
disk may be full. So a record can be edited without either: the changes then stay in this process's memory.
"""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from lorapod.client.job_index import IndexEntry, read_index
from lorapod.client.job_records import JobRecord, JobRequests
from lorapod.core.clock import Clock
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write, locked_within, make_writable_folder, retry_while_in_use
from lorapod.formats import records
from lorapod.formats.pod_order import JobAction

_RECORD_FILE = "job.json"
_REQUESTS_FILE = "request.json"
_FOLDER_BY_ACTION = {"train": "jobs", "generate": "generations"}
_CANCELLED = "cancelled"
_LAST_NUMBER = ".last-number"
_BRIEF_LOCK_SECONDS = 5  # for an edit that can do without the lock
_LONG_LOCK_SECONDS = 120  # for one that cannot
_FileContent = TypeVar("_FileContent", bound=records.VersionedRecord)


@dataclass(frozen=True)
class Edit:
    """A record that may be changed. Only the holder of the lock may start a run or add to the job's log."""

    record: JobRecord
    has_lock: bool


class JobFolder:
    """The folder that holds one job's record, request and log.

    It also holds notes, for the facts that other processes must learn even if the record cannot be written. A note is
    an empty file named `<subject>@<time>`, which needs no lock and no free space.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unsaved: tuple[bytes, bytes] | None = None  # the record as it is on disk, and as this process changed it
        self._writes = 0

    @property
    def log_file(self) -> Path:
        return self.path / "log.txt"

    @property
    def losses_file(self) -> Path:
        """The losses that were seen in the job's progress reports, in the format of metrics.jsonl."""
        return self.path / "losses.jsonl"

    def read(self) -> JobRecord:
        return self._record_from(self._read_bytes(_RECORD_FILE))

    def read_requests(self) -> JobRequests:
        return self._parse(JobRequests, _REQUESTS_FILE, self._read_bytes(_REQUESTS_FILE))

    def write(self, record: JobRecord) -> None:
        self._write_bytes(_RECORD_FILE, record.dump())
        self._unsaved = None
        self._writes += 1

    def write_requests(self, requests: JobRequests) -> None:
        self._write_bytes(_REQUESTS_FILE, requests.dump())

    def note_cancel(self, now: float) -> None:
        self._note(_CANCELLED, now)

    def note_end_of_bill(self, token: str, now: float) -> None:
        """Note when this computer ended the run with that token."""
        self._note(token, now)

    def forget_cancel(self) -> None:
        for note in self.path.glob(f"{_CANCELLED}@*"):
            note.unlink(missing_ok=True)

    def forget(self, clock: Clock) -> None:
        """Delete the record. The lock keeps a follower's edit from writing it back."""
        with locked_within(self.path, _BRIEF_LOCK_SECONDS, clock):
            retry_while_in_use(lambda: (self.path / _RECORD_FILE).unlink(missing_ok=True))

    @contextlib.contextmanager
    def editing(self, clock: Clock, *, needs_lock: bool = False) -> Iterator[Edit]:
        """Yield the record for a change, which is kept even after an error.

        Without the lock or without space, it is kept in memory, until another process writes the record.

        Raises:
            JobError: The edit `needs_lock`, and another process does not release it.
        """
        if not self.path.is_dir():  # Locking it would create a file in its place.
            raise self._damaged_error(_RECORD_FILE)
        seconds = _LONG_LOCK_SECONDS if needs_lock else _BRIEF_LOCK_SECONDS
        with locked_within(self.path, seconds, clock) as has_lock:
            if needs_lock and not has_lock:
                raise _busy_error(self.path)
            on_disk = self._read_bytes(_RECORD_FILE)
            record = self._record_from(on_disk)
            before = record.model_dump()
            writes_before = self._writes
            try:
                yield Edit(record, has_lock)
            finally:
                was_written = self._writes != writes_before
                if was_written or self._unsaved or record.model_dump() != before:
                    self._keep(record, on_disk, has_lock=has_lock)

    def _keep(self, record: JobRecord, on_disk: bytes, *, has_lock: bool) -> None:
        if has_lock:
            with contextlib.suppress(JobError):
                self.write(record)
                return
            on_disk = self._read_bytes(_RECORD_FILE)  # This edit may have written it before the disk filled.
        self._unsaved = (on_disk, record.dump())

    def _record_from(self, on_disk: bytes) -> JobRecord:
        """Parse the record, and apply this process's unsaved changes and every process's notes."""
        unsaved = self._unsaved
        content = unsaved[1] if unsaved and unsaved[0] == on_disk else on_disk
        record = self._parse(JobRecord, _RECORD_FILE, content)
        if not record.has_ended:
            record.stop_asked = record.stop_asked or min(self._noted_times(_CANCELLED), default=None)
        run = record.open_run
        if run:
            run.removed = run.removed or max(self._noted_times(run.token), default=None)
        return record

    def _note(self, subject: str, now: float) -> None:
        with contextlib.suppress(OSError):
            (self.path / f"{subject}@{now!r}").touch()

    def _noted_times(self, subject: str) -> list[float]:
        times = []
        with contextlib.suppress(OSError, ValueError):
            for path in self.path.iterdir():
                name, _, time_text = path.name.partition("@")
                if name == subject and time_text:
                    times.append(float(time_text))
        return times

    def _read_bytes(self, name: str) -> bytes:
        try:
            return retry_while_in_use((self.path / name).read_bytes)
        except OSError:
            raise self._damaged_error(name) from None

    def _write_bytes(self, name: str, content: bytes) -> None:
        try:
            atomic_write(self.path / name, content, durable=True)
        except OSError as error:
            raise JobError(
                "disk_full",
                f"The job's record cannot be saved in {self.path} ({error.strerror}). Free some space on that disk.",
            ) from None

    def _parse(self, content_type: type[_FileContent], name: str, content: bytes) -> _FileContent:
        key = str(self.path / name)
        parsed = records.parse_record(content_type, key, {key: content})
        if parsed is None:
            raise self._damaged_error(name)
        return parsed

    def _damaged_error(self, name: str) -> JobError:
        if not self.path.is_dir():
            return JobError("invalid_request", f"The job {self.path.name} has been deleted.")
        return JobError(
            "invalid_request",
            f"The job record {self.path / name} is missing or damaged. Delete its folder to remove the job from the "
            "list.",
        )


class JobHistory:
    """The folders of one action's jobs in one LORAPOD_HOME.

    A folder's name is its job's id, `<number>-<name>`. An app has thousands, and only `entries` reads them all.
    """

    def __init__(self, home: Path, action: JobAction = "train") -> None:
        self._home = home
        self._jobs_folder = home / _FOLDER_BY_ACTION[action]
        self._adding = threading.local()  # Its `names` are the folder's, for the thread that has locked it.

    def entries(self) -> list[tuple[JobFolder, JobRecord]]:
        """Return each job's folder and record, oldest first. An unreadable record is skipped, to not hide the rest."""
        return self._read(self._ids())

    def names(self) -> list[str]:
        return [job_id.partition("-")[2] for job_id in self._ids()]

    def with_id(self, job_id: str) -> JobFolder | None:
        """Return the job with exactly that id. Unlike `find`, this never takes it for a name."""
        return self.folder(job_id) if job_id in self._ids(job_id) else None

    def folder(self, job_id: str) -> JobFolder:
        """Return the folder of an id that this history has listed."""
        return JobFolder(self._jobs_folder / job_id)

    def versions(self) -> dict[str, tuple[int, int]]:
        """Return the time and size of each job's record, by id. No record is read."""
        versions = {}
        for job_id in self._ids():
            with contextlib.suppress(OSError):
                status = os.stat(f"{self._jobs_folder}/{job_id}/{_RECORD_FILE}")  # noqa: PTH116 (a Path is slow)
                versions[job_id] = (status.st_mtime_ns, status.st_size)
        return versions

    def named(self, name: str) -> list[tuple[JobFolder, JobRecord]]:
        """Return the entries of the jobs with that name."""
        return self._read(self._ids_named(name))

    def named_or_equal(self, name: str, digest: str) -> list[tuple[JobFolder, JobRecord]]:
        """Return the entries of the jobs with that name or that digest."""
        equal = [job_id for job_id, entry in self._index(with_runs=False).items() if entry.digest == digest]
        return self._read({*self._ids_named(name), *equal})

    def find(self, name: str | None) -> JobFolder | None:
        """Return the latest job with that name or id, or else with that RunPod id. For None, the latest of all."""
        found = [] if name is None else self._read(self._ids_named(name, or_id=True))
        if found:
            return found[-1][0]
        index = self._index(with_runs=True)
        job_ids = [job_id for job_id, entry in index.items() if name is None or name in entry.run_ids]
        if not job_ids:
            return None
        return JobFolder(self._jobs_folder / max(job_ids, key=lambda job_id: (index[job_id].created, _number(job_id))))

    @contextlib.contextmanager
    def locked_for_adding(self, *, is_urgent: bool = False) -> Iterator[None]:
        """Keep other processes from adding a job while the caller looks for a duplicate and adds its own.

        A caller that `is_urgent` waits briefly, and then goes ahead without the lock.
        """
        try:
            make_writable_folder(self._jobs_folder)
            self._jobs_folder.chmod(0o700)  # Requests hold signed links and a pod's environment.
        except OSError as error:
            raise JobError(
                "invalid_request",
                f"Job records cannot be saved in {self._home} ({error.strerror}). Set LORAPOD_HOME to another folder.",
            ) from None
        seconds = _BRIEF_LOCK_SECONDS if is_urgent else _LONG_LOCK_SECONDS
        with locked_within(self._jobs_folder, seconds, Clock()) as has_lock:
            if not (has_lock or is_urgent):
                raise _busy_error(self._jobs_folder)
            self._adding.names = self._ids()
            try:
                yield
            finally:
                self._adding.names = None

    def add(self, record: JobRecord, requests: JobRequests) -> JobFolder:
        """Write a new job's folder. Call this inside `locked_for_adding`."""
        used_numbers = self._used_numbers()
        number = 1 + max([len(self._ids()), *used_numbers])
        while (self._jobs_folder / f"{number}-{record.name}").exists():
            number += 1
        job_folder = JobFolder(self._jobs_folder / f"{number}-{record.name}")
        self._adding.names = None
        if used_numbers:
            self.retire_id(job_folder)
        job_folder.write_requests(requests)
        job_folder.write(record)  # The record comes last, because it makes the job visible to other processes.
        return job_folder

    def retire_id(self, job_folder: JobFolder) -> None:
        """Keep a job's id from being used again, or a deleted job's `Job` would act on the next job of its name.

        From the first deletion on, the highest number so far is the name of an empty file.
        """
        with contextlib.suppress(OSError):
            notes = self._jobs_folder / _LAST_NUMBER
            notes.mkdir(exist_ok=True)
            (notes / str(_number(job_folder.path.name))).touch()
            for lower in sorted(self._used_numbers())[:-1]:
                (notes / str(lower)).unlink(missing_ok=True)

    def forget_deleted(self) -> None:
        """Remove the jobs whose folders are gone from the index."""
        self._index(with_runs=False)

    def _used_numbers(self) -> list[int]:
        return [_number(note.name) for note in (self._jobs_folder / _LAST_NUMBER).glob("*")]

    def _ids(self, containing: str = "") -> list[str]:
        try:
            names = getattr(self._adding, "names", None)
            if names is None:
                names = os.listdir(self._jobs_folder)  # noqa: PTH208 (thousands of Paths are slow to make)
        except OSError:
            return []
        return [name for name in names if containing in name and name[0] != "."]

    def _ids_named(self, name: str, *, or_id: bool = False) -> list[str]:
        candidates = self._ids(name)
        return [job_id for job_id in candidates if job_id.partition("-")[2] == name or (or_id and job_id == name)]

    def _read(self, job_ids: Iterable[str]) -> list[tuple[JobFolder, JobRecord]]:
        entries = []
        for job_id in job_ids:
            job_folder = JobFolder(self._jobs_folder / job_id)
            with contextlib.suppress(JobError):
                entries.append((job_folder, job_folder.read()))
        return sorted(entries, key=lambda entry: (entry[1].created, _number(entry[0].path.name)))

    def _index(self, *, with_runs: bool) -> dict[str, IndexEntry]:
        def read(job_id: str) -> JobRecord:
            return JobFolder(self._jobs_folder / job_id).read()

        return read_index(self._jobs_folder, self._ids(), _RECORD_FILE, read, with_runs=with_runs)


def _number(job_id: str) -> int:
    number = job_id.partition("-")[0]
    return int(number) if number.isdecimal() else 0


def _busy_error(folder: Path) -> JobError:
    return JobError(
        "conflict",
        f"Another lorapod command is using {folder}. If it is suspended (Ctrl-Z), continue it with `fg` or end it.",
    )
