"""The jobs that this computer remembers. A later release must go on reading these files."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from lorapod.client.store_access import StoreAccess
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write, locked, make_writable_folder
from lorapod.formats import records
from lorapod.formats.pod_order import PodOrder

State = Literal["queued", "starting", "running", "stopping", "paused", "finished", "stopped", "failed"]
Where = Literal["local", "endpoint", "pod"]
ENDED = ("finished", "stopped", "failed")
_RECORD, _REQUEST = "job.json", "request.json"


class JobRun(BaseModel):
    """One process here, one job in a queue, or one pod. It is written down before it is asked for."""

    token: str
    sent: float
    id: str | None = None  # RunPod's, once its answer has come
    earlier: list[str] = []  # the attempts that the store had before it
    from_step: int = 0
    heard: float | None = None  # when it last showed that it is at work
    in_doubt_since: float | None = None
    told_to_stop: bool = False
    ended: float | None = None
    fruitless: bool = False
    # Of a pod:
    order: PodOrder | None = None
    start_timeout: float = 0
    gpu: str | None = None
    usd_per_hour: float = 0
    ssh_command: str | None = None
    log_cursor: tuple[str, int] | None = None  # the time of the last line, and how many lines had that time
    removed: float | None = None  # when its bill ended, which may be known before how the run did
    kept: bool = False  # stopped, with files on its volume that the store lacks

    def pod_usd(self, now: float) -> float:
        return max(0, (self.ended or self.removed or now) - self.sent) * self.usd_per_hour / 3600 if self.id else 0


class JobRecord(records.VersionedRecord):
    name: str
    model: str
    where: Where
    endpoint: str | None = None
    store: StoreAccess
    out: str
    cwd: str = ""
    digest: str = ""  # of the request, its files and where it runs; empty for a pod that was found, not started
    quote: dict[str, Any] = {}
    steps_total: int | None = None
    max_cost_usd: float | None = None
    created: float
    began: float  # when it was last submitted or resumed
    state: State = "queued"
    detail: str = ""
    stop_asked: float | None = None
    looked: float = 0
    next_try: float = 0
    runs: list[JobRun] = []
    progress: dict[str, Any] = {}
    gpu_use: float | None = None
    result: dict[str, Any] | None = None
    is_fetched: bool = False

    @property
    def open_run(self) -> JobRun | None:
        return self.runs[-1] if self.runs and self.runs[-1].ended is None else None


class JobRequests(records.VersionedRecord):
    asked: dict[str, Any] = {}  # as the user gave it
    sent: dict[str, Any] = {}  # the `input` that a worker gets
    runpod: dict[str, Any] = {}


@dataclass(frozen=True)
class JobFolder:
    """One job's folder."""

    folder: Path

    @property
    def log_file(self) -> Path:
        return self.folder / "log.txt"

    @property
    def losses(self) -> Path:
        """As they were seen in the job's progress, in the form of metrics.jsonl."""
        return self.folder / "losses.jsonl"

    def read(self) -> JobRecord:
        return self._read(JobRecord, _RECORD)

    def requests(self) -> JobRequests:
        return self._read(JobRequests, _REQUEST)

    def write(self, content: JobRecord | JobRequests) -> None:
        atomic_write(
            self.folder / (_RECORD if isinstance(content, JobRecord) else _REQUEST), content.dump(), durable=True
        )

    @contextlib.contextmanager
    def editing(self) -> Iterator[JobRecord]:
        """One process or thread at a time. Whatever was changed is kept, also after an error."""
        with locked(self.folder):
            record = self.read()
            before = json.dumps(record.model_dump())
            try:
                yield record
            finally:
                if json.dumps(record.model_dump()) != before:
                    self.write(record)

    def _read(self, kind: Any, name: str) -> Any:
        path = self.folder / name
        with contextlib.suppress(OSError):
            if found := records.parse(kind, str(path), {str(path): path.read_bytes()}):
                return found
        raise JobError("invalid_request", f"{path} is missing or damaged: remove its folder to forget that job.")


class JobHistory:
    def __init__(self, home: Path) -> None:
        self._home, self._folder = home, home / "jobs"

    def entries(self) -> list[tuple[JobFolder, JobRecord]]:
        """Oldest first. One that cannot be read must not hide the others."""
        found = []
        for entry in (JobFolder(path.parent) for path in self._folder.glob(f"*/{_RECORD}")):
            with contextlib.suppress(JobError):
                found.append((entry, entry.read()))
        return sorted(found, key=lambda pair: pair[1].created)

    @contextlib.contextmanager
    def adding(self) -> Iterator[None]:
        """Between looking for a job and adding it, no one else may."""
        try:
            make_writable_folder(self._folder)
            self._folder.chmod(0o700)  # requests hold links and a pod's environment
        except OSError as error:
            message = (
                f"Jobs cannot be remembered in {self._home} ({error.strerror}): set LORAPOD_HOME to another folder."
            )
            raise JobError("invalid_request", message) from None
        with locked(self._folder):
            yield

    def add(self, record: JobRecord, requests: JobRequests) -> JobFolder:
        number = 1 + sum(1 for _ in self._folder.glob("*/"))
        while (entry := JobFolder(self._folder / f"{number}-{record.name}")).folder.exists():
            number += 1
        entry.write(requests)
        entry.write(record)
        return entry
