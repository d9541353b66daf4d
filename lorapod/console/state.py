"""What the console keeps between visits: the settings, the dataset, and which job is open.

All browser windows share one state.
"""

import contextlib
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorapod.client import Client, Job
from lorapod.console.dataset import BEFORE, PICTURES, ConsoleDataset
from lorapod.console.form import SettingsForm
from lorapod.console.job_watcher import JobWatcher
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.redact import Redactor
from lorapod.core.urls import is_link
from lorapod.core.validation import as_list
from lorapod.formats import records
from lorapod.formats.output_folder import OutputFolder
from lorapod.hardware import nvml
from lorapod.hardware.device import can_train_here
from lorapod.models import MODELS

_UNUSED_SNAPSHOT_SECONDS = 24 * 3600  # a snapshot of the dataset that no job names is removed at this age


class SavedState(records.VersionedRecord):
    """The content of desk.json."""

    format: int = 2  # format 1 lacks chosen_kind
    form: SettingsForm = SettingsForm()
    link: str | None = None  # the link that the whole dataset came from, until the dataset is edited
    job: str | None = None  # the id of the job that the Job tab shows
    tab: str = "data"
    chosen_kind: str = "image"  # what to teach; it counts only for a model that both generates and edits

    @property
    def kind(self) -> str:
        """What the user wants to teach: "image", "video" or "edit"."""
        model = MODELS[self.form.model]
        return self.chosen_kind if self.chosen_kind in model.kinds else model.kind


class ConsoleState:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.output = folder / "output"
        self.dataset = ConsoleDataset(folder / "dataset")
        self.lock = threading.RLock()
        self._state_file = folder / "desk.json"
        self._snapshots = folder / "datasets"
        self._watchers: dict[str, JobWatcher] = {}
        self.output.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        self.saved = self._load()

    def client(self) -> Client:
        """Make a new client, so that it sees keys that were entered since the console started."""
        return Client()

    @contextlib.contextmanager
    def editing(self) -> Iterator[SavedState]:
        """Lock the state for a change, and write it to disk afterwards."""
        with self.lock:
            yield self.saved
            atomic_write(self._state_file, Redactor().prose(self.saved.dump().decode()).encode())

    def request(self, *, snapshot: bool = False) -> dict[str, Any]:
        """Build a request from the settings and the dataset. With `snapshot`, later edits do not change its files."""
        with self.lock:
            form = self.saved.form
            is_edit = self.saved.kind == "edit"
            if is_edit:
                self._require_pairs()
                # Its captions are instructions, which cannot be generated.
                form = form.model_copy(update={"write_captions": False})
            snapshot_folder = self.dataset.snapshot(self._snapshots) if snapshot else None
            return form.to_request(self.dataset.source_params(with_controls=is_edit, snapshot=snapshot_folder))

    def can_reuse(self, job: Job) -> bool:
        """Return whether a new job can start from this one's settings and dataset.

        The request of a pod that another computer started is not known here, and the demo's model is a toy.
        """
        dataset_path = _params_of(job).get("dataset_path")
        return isinstance(dataset_path, str) and not Path(dataset_path).is_relative_to(self.folder / "demo")

    def reuse_job(self, job_id: str) -> None:
        """Replace the settings and the dataset with a job's, including the captions that were generated for it."""
        watcher = self.watcher(job_id)
        new_dataset = self._copy_dataset_of(watcher)
        with self.editing() as saved:
            self.dataset.clear()
            new_dataset.folder.rename(self.dataset.folder)
            form = SettingsForm.from_job(watcher.job.request, watcher.status)
            form.max_cost_usd = form.max_cost_usd or saved.form.max_cost_usd  # a local job has no cap
            saved.form = form
            saved.chosen_kind = "edit" if self.dataset.has_pairs() else "image"
            saved.link = None
            saved.tab = "data"

    def watcher(self, job_id: str) -> JobWatcher:
        """Return the job's watcher, starting one only if the job has never had one."""
        with self.lock:
            return self._watchers.get(job_id) or self.watch(self.client().job(job_id))

    def watch(self, job: Job, *, resume_paused: bool = False) -> JobWatcher:
        """Make sure that a job is being watched. A watcher that has seen the job end is replaced by a new one.

        A job that the console did not start is only observed, unless `resume_paused` is set. Its files are copied
        to a folder named after its id.
        """
        with self.lock:
            watcher = self._watchers.get(job.id)
            if watcher and not (watcher.is_done or watcher.status.has_ended):
                watcher.resumes_paused |= resume_paused
                return watcher
            is_own_job = self._was_started_here(job)
            out = self.output if is_own_job else self.output / job.id
            poll_seconds = self.client().services.poll_seconds
            watcher = JobWatcher(job, out, poll_seconds, resumes_paused=is_own_job or resume_paused)
            self._watchers[job.id] = watcher
            return watcher

    def fetch_save(self, path: Path) -> None:
        """Download the periodic save that a watched job has at this path. Do nothing for any other path."""
        with self.lock:
            watchers = [watcher for watcher in self._watchers.values() if watcher.folder == path.parent]
        if not watchers:
            return
        # Jobs of one name share a folder, which has the report of the one that was opened last.
        job = next((watcher for watcher in watchers if watcher.job.id == self.saved.job), watchers[-1]).job
        steps = [step for step in OutputFolder(path.parent, job.name).saves_among([path.name]) if step is not None]
        if steps:
            with contextlib.closing(self.client().job(job.id)) as own_handle:  # The watcher closes its own store.
                own_handle.fetch_saves(steps, path.parent.parent)

    def watch_unfinished_jobs(self) -> None:
        for job in self.client().jobs():
            if self._was_started_here(job) and not job.status.has_ended:
                self.watch(job)

    def remove_unused_snapshots(self) -> None:
        in_use = {Path(str(_params_of(job).get("dataset_path") or "")).parent for job in self.client().jobs()}
        for snapshot in set(self._snapshots.glob("*")) - in_use:
            if time.time() - snapshot.stat().st_mtime > _UNUSED_SNAPSHOT_SECONDS:
                shutil.rmtree(snapshot, ignore_errors=True)

    def _require_pairs(self) -> None:
        """Raise if an edit has no 'before' images. A model that also generates would train on the rest as photos."""
        if self.dataset.files(PICTURES) and not self.dataset.has_pairs():
            raise JobError(
                "dataset",
                "An edit needs 'before' images. On the Data tab, add one with the same file name as each 'after' "
                "image, or choose another thing to teach.",
            )

    def _load(self) -> SavedState:
        """Read the state file. If it is missing or damaged, start with the defaults."""
        if self._state_file.exists():
            name = str(self._state_file)
            saved = records.parse_record(SavedState, name, {name: self._state_file.read_bytes()})
            if saved:
                return saved
        return SavedState(form=SettingsForm(where="local" if can_train_here() and nvml.read_gpu() else "pod"))

    def _was_started_here(self, job: Job) -> bool:
        return job.folder.parent == self.output

    def _copy_dataset_of(self, watcher: JobWatcher) -> ConsoleDataset:
        """Copy a job's dataset to a separate folder, so that a failure leaves the present dataset as it is."""
        params = _params_of(watcher.job)
        sources = [(source, BEFORE) for source in as_list(params.get("control_path") or [])[:1]]
        sources += [(source, PICTURES) for source in as_list(params.get("dataset_path") or [])]
        if not (sources and all(is_link(source) or Path(source).exists() for source, _ in sources)):
            raise JobError(
                "dataset", f"The dataset of {watcher.job.name} is not on this computer. Add its files on the Data tab."
            )

        dataset = ConsoleDataset(self.folder / "new-dataset")
        dataset.clear()
        for source, part in sources:
            dataset.add(source, part)
        watcher.wait_for_files()
        generated_captions = (watcher.result or {}).get("captions_path")  # The folder alone may be another job's.
        if generated_captions:
            dataset.add(generated_captions, PICTURES)
        return dataset


def _params_of(job: Job) -> dict[str, Any]:
    return job.request.get("params") or {}
