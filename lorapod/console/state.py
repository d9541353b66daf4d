"""What the console keeps between visits: the settings, the dataset, and which job is open. All tabs share it."""

import contextlib
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorapod.client import Client, Job
from lorapod.console.dataset import BEFORE, PICTURES, ConsoleDataset
from lorapod.console.form import Form
from lorapod.console.job_watcher import JobWatcher
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.urls import is_link
from lorapod.core.validation import as_list
from lorapod.formats import records
from lorapod.hardware import nvml
from lorapod.models import MODELS

_UNUSED_SECONDS = 24 * 3600  # after which a frozen dataset that no job names is removed


class SavedState(records.VersionedRecord):
    form: Form = Form()
    link: str | None = None  # where all of the dataset came from, until it is edited
    job: str | None = None
    tab: str = "data"


class ConsoleState:
    def __init__(self, folder: Path) -> None:
        self.folder, self.output, self._file = folder, folder / "output", folder / "desk.json"
        self.collection, self.lock = ConsoleDataset(folder / "dataset"), threading.RLock()
        self._followers: dict[str, JobWatcher] = {}
        self.output.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        stored = {str(self._file): self._file.read_bytes()} if self._file.exists() else {}
        first = SavedState(form=Form(where="local" if nvml.read_gpu() else "pod"))
        self.kept = records.parse(SavedState, str(self._file), stored) or first

    def client(self) -> Client:
        """A new one, which has the keys as they are now."""
        return Client()

    @contextlib.contextmanager
    def editing(self) -> Iterator[SavedState]:
        with self.lock:
            yield self.kept
            atomic_write(self._file, self.kept.dump())

    def request(self, *, frozen: bool = False) -> dict[str, Any]:
        with self.lock:
            form, root = self.kept.form, self.collection.frozen(self.folder / "datasets") if frozen else None
            is_edit = bool(MODELS[form.model].max_controls)
            form = form.model_copy(update={"write_captions": form.write_captions and not is_edit})
            return form.request(self.collection.sources(with_before=is_edit, root=root))

    def may_start_from(self, job: Job) -> bool:
        """Not from a pod that another computer has started, nor from the demo, whose model is a toy."""
        source = (job.request.get("params") or {}).get("dataset_path")
        return isinstance(source, str) and not Path(source).is_relative_to(self.folder / "demo")

    def start_from(self, job_id: str) -> None:
        """With that job's settings, its dataset and the captions that were written for it."""
        follower = self.follower(job_id)
        params = follower.job.request.get("params") or {}
        sources = [(source, BEFORE) for source in as_list(params.get("control_path") or [])[:1]]
        sources += [(source, PICTURES) for source in as_list(params.get("dataset_path") or [])]
        if not (sources and all(is_link(source) or Path(source).exists() for source, _ in sources)):
            raise JobError("dataset", f"The dataset of {follower.job.name} is not on this computer: add it again.")
        (new := ConsoleDataset(self.folder / "new-dataset")).clear()
        for source, part in sources:
            new.add(source, part)
        if (written := follower.folder / "captions").is_dir():
            new.add(str(written), PICTURES)
        with self.editing() as kept:
            self.collection.clear()
            new.folder.rename(self.collection.folder)
            form = Form.of(follower.job.request, follower.status)
            form.max_cost_usd = form.max_cost_usd or kept.form.max_cost_usd  # a job here has none
            kept.form, kept.link, kept.tab = form, None, "data"

    def follower(self, job_id: str) -> JobWatcher:
        with self.lock:
            return self._followers.get(job_id) or self.follow(self.client().job(job_id))

    def follow(self, job: Job, *, goes_on: bool = False) -> JobWatcher:
        """Anew, if it was followed to an end. Another client's job is only watched, and its files are copied."""
        with self.lock:
            is_ours = job.folder.parent == self.output
            if (old := self._followers.get(job.id)) and not (old.is_done or old.status.has_ended):
                old.goes_on |= goes_on
                return old
            out, pause = self.output if is_ours else self.output / job.id, self.client().services.poll_seconds
            self._followers[job.id] = JobWatcher(job, out, pause, goes_on=is_ours or goes_on)
            return self._followers[job.id]

    def watch_open_jobs(self) -> None:
        jobs, used = self.client().jobs(), set()
        for job in jobs:
            if job.folder.parent == self.output and not job.status.has_ended:
                self.follow(job)
            used.add(Path((job.request.get("params") or {}).get("dataset_path") or "").parent)
        for copy in set(self.folder.glob("datasets/*")) - used:
            if time.time() - copy.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(copy, ignore_errors=True)
