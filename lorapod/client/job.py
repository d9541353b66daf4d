"""A submitted job, as a user of the client controls it."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorapod.client import deletion, endpoint_code, publish, saves, sent_photos, uploads
from lorapod.client.download import pull
from lorapod.client.drivers.base import Driver
from lorapod.client.drivers.endpoint import EndpointDriver
from lorapod.client.drivers.local import LocalDriver
from lorapod.client.drivers.pod import PodDriver, stray_pods
from lorapod.client.generation_lifecycle import GenerationLifecycle
from lorapod.client.job_folders import Edit, JobFolder
from lorapod.client.job_records import JobRecord
from lorapod.client.job_store import JobStore
from lorapod.client.kept_pods import RECOVERY_SECONDS, KeptPods, describe_restart
from lorapod.client.lifecycle import JobLifecycle
from lorapod.client.local_copies import note_download_folder
from lorapod.client.own_files import OwnFiles, newest_result
from lorapod.client.picture_download import fetch_pictures
from lorapod.client.progress import Glimpse, read_glimpse
from lorapod.client.resume import (
    cap_after_resume,
    quote_remaining,
    reopen_job,
    require_inputs,
    require_more_training,
    require_own_job,
    require_own_name,
    require_steps_after,
    resume_problems,
    saved_step,
    total_steps,
)
from lorapod.client.services import Services
from lorapod.client.shared_lifecycle import SharedLifecycle, catch_up, remove_inline_dataset
from lorapod.client.status import Status, status_of
from lorapod.client.sync import interrupted_by
from lorapod.core.errors import JobError
from lorapod.core.results import Result, error_from, with_metadata
from lorapod.core.settings import absolute_path
from lorapod.formats.records import LOG_KEY
from lorapod.run_state.job_settings import JobSettings
from lorapod.run_state.saves import JobSaves, OwnRecords
from lorapod.run_state.trained_job import TrainedJob
from lorapod.runpod_api.http import RefusedError
from lorapod.runpod_api.rest import Pod

_DRIVERS: dict[str, type[Driver]] = {"local": LocalDriver, "endpoint": EndpointDriver, "pod": PodDriver}
_LIFECYCLES = {"train": JobLifecycle, "generate": GenerationLifecycle}
_LOCAL_POLL_SECONDS = 0.25
_END_SECONDS = 180  # how long a job that is to be deleted may take to end


def is_ready(status: Status) -> bool:
    return status.state == "running" or status.has_ended


def has_ended(status: Status) -> bool:
    return status.has_ended


class Job:
    """A submitted job. Get one from `Client.submit`, `Client.job` or `Client.jobs`.

    Its state is kept in a folder under `LORAPOD_HOME`, so several processes can follow or control the same job, and
    the job keeps running when the process that submitted it exits.

    Attributes:
        name: The job's name, which is also the name of its folder in the store and in the output folder.
        id: An id that is unique on this computer. Several jobs may have the same name.
        action: "train" or "generate". A job that generates has no saves, and cannot be resumed.
    """

    def __init__(self, services: Services, job_folder: JobFolder) -> None:
        record = job_folder.read()
        self.name = record.name
        self.id = job_folder.path.name
        self.action = record.action
        self._services = services
        self._clock = services.clock
        self._job_folder = job_folder
        self._store_access = record.store
        self._store: JobStore | None = None
        self._store_lock = threading.Lock()
        self._poll_seconds = services.poll_seconds
        if record.where == "local":
            self._poll_seconds = min(services.poll_seconds, _LOCAL_POLL_SECONDS)

    @property
    def status(self) -> Status:
        """The status at the last poll by any process. Call `refresh` for the current one."""
        return self._status_of(self._job_folder.read())

    @property
    def request(self) -> dict[str, Any]:
        """The request as it was given to `Client.prepare`. It is empty for a pod that another computer started."""
        return self._job_folder.read_requests().asked

    @property
    def folder(self) -> Path:
        """The folder in which `fetch` puts the job's files by default."""
        return Path(self._job_folder.read().out, self.name)

    @property
    def poll_seconds(self) -> float:
        """The pause between two polls of `follow`."""
        return self._poll_seconds

    def refresh(self) -> Status:
        """Poll the job once, and return its status. This removes a pod that should have ended, and starts nothing.

        If the poll fails, the last known status is returned with the cause in `Status.trouble`.
        """
        try:
            return self._poll(may_start_run=False)
        except JobError as error:
            return self._status_of(self._job_folder.read(), trouble=str(error))

    def advance(self) -> Status:
        """Poll the job once, and submit it again if it is paused. The new run is billed.

        A failure to reach RunPod or the store is returned in `Status.trouble`, since it may pass.

        Raises:
            JobError: The poll failed for another reason, such as a key that RunPod refuses.
        """
        try:
            return self._poll(may_start_run=True)
        except JobError as error:
            if isinstance(error, RefusedError) or error.code not in ("runpod", "store"):
                raise
            return self._status_of(self._job_folder.read(), trouble=str(error))

    def follow(self) -> Iterator[Status]:
        """Yield the status after each poll, until the job has ended. A paused job is submitted again, as in `advance`.

        The last status is "finished", "stopped" or "failed". Leaving the loop early does not stop the job.
        """
        while True:
            status = self.advance()
            yield status
            if status.has_ended:
                return
            self._clock.sleep(self._poll_seconds)

    def wait_until_ready(self, timeout: float = math.inf) -> Status:
        """Follow the job until a worker is running it or it has ended, and return that status.

        Raises:
            TimeoutError: `timeout` seconds have passed. The job is not stopped.
        """
        return self._wait_for(is_ready, timeout)

    def wait(self, timeout: float = math.inf) -> Status:
        """Follow the job until it has ended, and return its last status. A failed job is returned, not raised.

        Raises:
            TimeoutError: `timeout` seconds have passed. The job is not stopped.
        """
        return self._wait_for(has_ended, timeout)

    def cancel(self, *, force: bool = False) -> Status:
        """Ask the job to save and stop. This does not wait for the save: call `wait` for that.

        This works while the store is down, this computer's disk is full, or another process has the job's lock.

        Args:
            force: End the job at once, without a last save. On an endpoint the worker may still save. The job's pods
                are removed, with any LoRA that only they hold. That includes those in `Status.kept_pods`.
        """
        with self._stopping() as edit:
            open_run = edit.record.open_run
            if force:
                if open_run:
                    open_run.told_to_stop = self._driver(edit).stop(open_run, force=True)
                self._kept_pods(edit).discard()
        return self.advance()

    def delete(self) -> Result:
        """Stop the job, and delete all of it from its store and from this computer, as `Client.delete` does.

        If another job has taken its name in the store, that job's files stay.
        """
        self.close()
        folders = [self._job_folder] if self._job_folder.path.is_dir() else []
        target = deletion.DeletionTarget(name=self.name, store=self._store_access if folders else None, folders=folders)
        return deletion.delete(self._services, target, lambda folder: end_job(self._services, folder))

    def interrupt(self) -> Status:
        """End the job at once, without a last save. Unlike a forced `cancel`, this discards no kept pod.

        The running pod is kept too, if it has trained to the end or its store has been failing.
        """
        with self._stopping() as edit:
            open_run = edit.record.open_run
            if open_run:
                open_run.told_to_stop = self._driver(edit).interrupt(open_run)
        return self.advance()

    def enforce_limits(self) -> bool:
        """End the job's bill if it is past a limit, without the store. Return whether it may still be billing."""
        with self._job_folder.editing(self._clock) as edit:
            run = edit.record.open_run
            try:
                return run is not None and self._driver(edit).enforce_limits(run)
            except JobError:
                return True

    def check_resume(self, *, steps: int | str | None = None, max_cost_usd: float | None = None) -> int | None:
        """Raise if `resume` would train nothing new with these arguments. Return the total that `steps` stands for."""
        self._require_training()
        self._catch_up_if_ended()
        record = self._job_folder.read()
        require_own_job(record)
        total = total_steps(record, steps)
        if record.has_ended:
            require_more_training(record, total, max_cost_usd)
            sent_photos.require_kept(self._job_folder)
            if total or record.where != "local":
                own_files = self._own_files()
                newest_save = own_files.newest_save()  # A worker may have saved after its last report was read.
                require_steps_after(record, total, newest_save.step if newest_save else 0)
            if record.where != "local":
                require_own_name(record, own_files)
                require_inputs(self._job_folder, record, self.store())
        return total

    def resume_problems(self, *, steps: int | str | None = None, max_cost_usd: float | None = None) -> dict[str, str]:
        """Return a message for each of these arguments that `resume` would refuse, by its name.

        Only the job's record is read, so a form can ask while the user types. `check_resume` also asks the store.
        """
        self._require_training()
        record = self._job_folder.read()
        require_own_job(record)
        return resume_problems(record, steps, max_cost_usd)

    def quote_resume(self, steps: int | str | None = None) -> dict[str, Any]:
        """Estimate the `seconds`, `usd` and `usd_per_hour` of resuming the job up to `steps` total steps.

        `max_cost_usd` is the cap that the job then has, unless `resume` is given another. `steps_total` is the
        total that `steps` stands for.

        Raises:
            JobError: Another computer started the job.
        """
        self._require_training()
        record = self._job_folder.read()
        require_own_job(record)
        steps = total_steps(record, steps)
        quote = quote_remaining(record, saved_step(self._status_of(record)), steps)
        cap = cap_after_resume(record, steps, self._clock.now())
        return quote | {"max_cost_usd": cap, "steps_total": steps or record.steps_total}

    def resume(self, *, steps: int | str | None = None, max_cost_usd: float | None = None) -> Status:
        """Restart an ended job from its last checkpoint. Remote jobs are billed again from here on.

        A job that has not ended is left as it is.

        Args:
            steps: The new total of steps, or text such as "+500" to add to it. A finished job needs more than it had.
            max_cost_usd: The new spending cap for the whole job. A job that stopped at the user's cap needs a higher
                one. A default cap is raised by itself.

        Raises:
            JobError: The job needs more steps or a higher cap, another computer started it, or it cannot start.
        """
        steps = self.check_resume(steps=steps, max_cost_usd=max_cost_usd)
        uploads.prepare_to_resume(self.store(), self._job_folder)
        endpoint = self._job_folder.read().endpoint
        if endpoint:
            endpoint_code.restore_code(self._services, endpoint)
        with self._job_folder.editing(self._clock, needs_lock=True) as edit:
            record = edit.record
            if not record.has_ended:
                return self._status_of(record)
            reopen_job(self._job_folder, record, steps=steps, max_cost_usd=max_cost_usd, now=self._clock.now())
        return self.start()

    @interrupted_by(None)  # A cancelled task must not leave a job that is recorded and never started.
    def start(self) -> Status:
        """Start the first run after the job was recorded or resumed, and raise if it cannot start.

        `Client.submit` and `resume` call this.
        """
        with self._job_folder.editing(self._clock, needs_lock=True) as edit:
            self._lifecycle(edit).start_run_if_needed(is_first=True)
        record = edit.record
        if record.state == "failed" and record.result:
            error = error_from(record.result)
            error.job_name = self.name
            raise error
        return self._status_of(record)

    def fetch(
        self,
        out: Path | str | None = None,
        on_file: Callable[[str], None] = lambda name: None,
        *,
        recover: bool = True,
    ) -> Result:
        """Download the job's files to `<out>/<name>/`, and return its `train` result with their local paths.

        For a job that is still running or has failed, this is its newest save. The result's `loras` is empty if
        nothing has been saved yet. Another job's files under the same name are never returned.

        A job that generates returns its `generate` result, with the pictures that are done.

        Args:
            out: The output folder. The default is the one that the job was prepared with.
            on_file: A function that is called with a description of each download before it starts.
            recover: Call `recover` first. If that fails, the result has the cause among its warnings.

        Raises:
            JobError: The store cannot be read, a LoRA is missing or damaged, or the folder cannot be written.
        """
        if self.action == "generate":
            pictures = fetch_pictures(self._services, self._job_folder, self._folder_in(out))
            return with_metadata(pictures, self.status.metadata)
        warnings: list[str] = []
        if recover:
            try:
                self.recover(warnings.append)
            except JobError as error:
                warnings.append(str(error))
        record = self._job_folder.read()
        own_files = OwnFiles(record, self.store())
        result = with_metadata(newest_result(record, own_files, self.store()), self._status_of(record).metadata)
        result = result | {"warnings": [*result.get("warnings", []), *warnings]}
        if record.where == "pod":
            cost = (result.get("cost") or {}) | {"pod_usd": self._status_of(record).usd}
            result = result | {"cost": cost}
        folder = self._folder_in(out)
        local_result = pull(
            self.store(),
            result,
            folder,
            on_file,
            owns_folder=own_files.owns_folder,
            owns_captions=not own_files.had_other_owner or bool(result.get("captions_path")),
            lora_folder=record.recovered_folder_of(result),
            with_saves=lambda pulled: saves.saves_of_result(record, own_files, self.store(), pulled, folder),
        )
        with self._job_folder.editing(self._clock) as edit:
            # The job may have finished, or been resumed, during the download.
            edit.record.is_fetched = record.state == "finished" and edit.record.state == "finished"
        uploads.remove_from_store(self.store(), self._job_folder, self._services.home)
        remove_inline_dataset(self.store(), edit.record)
        return local_result

    def saves(self) -> list[dict[str, Any]]:
        """Return the saves that the job has in its store now, oldest first, as a result's `saves` has them.

        A file has a `path` only if it is on this computer.

        Raises:
            JobError: The store cannot be read.
        """
        return list(self.compare_saves()["saves"])

    def compare_saves(self) -> dict[str, Any]:
        """Return the job's `saves` as `saves` does, with the `recommended_step` and the `advice` that a result has.

        Raises:
            JobError: The store cannot be read.
        """
        found = self._find_saves(self._own_files())
        return {"saves": saves.describe_saves(self.store(), found.saves, self.folder)} | found.recommendation.fields()

    def trained(self) -> TrainedJob:
        """Return the job's saves and settings, from which `generate` works. Raise if it has saved no LoRA."""
        own_files = self._own_files()
        found = self._find_saves(own_files)
        found.loras_at(None)
        records = own_files.records()
        assert records is not None  # Without them, the job would have no LoRAs.
        return TrainedJob(found, self._settings(records))

    def fetch_saves(
        self,
        steps: Iterable[int] | None = None,
        out: Path | str | None = None,
        on_file: Callable[[str], None] = lambda name: None,
    ) -> list[dict[str, Any]]:
        """Download saves to `<out>/<name>/`, and return them with their local paths. No other file there is changed.

        Args:
            steps: The steps to download. The default is all of them.
            out: The output folder. The default is the one that the job was prepared with.
            on_file: A function that is called with the name of each file before its download starts.

        Raises:
            JobError: The job has no such save, the store cannot be read, or a LoRA is damaged.
        """
        found = self._find_saves(self._own_files())
        return saves.fetch_saves(self.store(), found, steps, self._folder_in(out), on_file)

    def publish(
        self,
        repo: str,
        *,
        step: int | None = None,
        public: bool = False,
        replace: bool = False,
        previews: bool = True,
        on_file: Callable[[str], None] = lambda name: None,
    ) -> Result:
        """Push a save to a Hugging Face repo with its model card. No training image and no caption is sent.

        The save is downloaded to `folder` first.

        Args:
            repo: The repo, as "owner/name". It is created if it does not exist.
            step: The save's step. The default is the job's `loras`.
            public: Create the repo as public, and accept one that is public already.
            replace: Replace a different LoRA of the same file name in the repo.
            previews: Show the step's previews on the model card.
            on_file: A function that is called with a description of each transfer before it starts.

        Returns:
            The `step`, the `repo` with its `url` and whether it is `private`, the uploaded `files`, and `warnings`.

        Raises:
            JobError: The job has no such save, the token may not write to the repo, or the repo needs `public` or
                `replace`.
        """
        self._require_training()
        destination = publish.Destination(
            location=publish.check_repo(repo, self.store().location, public=public),
            may_replace=replace,
            with_previews=previews,
            retry_seconds=self._services.retry_seconds,
        )
        own_files = self._own_files()
        loras = self._find_saves(own_files).loras_at(step)
        records = own_files.records()
        assert records is not None  # Without them, the job would have no LoRAs.
        settings = self._settings(records)
        return publish.publish_save(
            self.store(), records, settings, loras, destination, folder=self.folder, on_file=on_file
        )

    def recover(self, on_start: Callable[[str], None] = lambda message: None) -> None:
        """Have an ended job's kept pods upload their saves and remove themselves, and wait for that.

        Each pod is started again, and its GPU is billed for a few minutes.

        Args:
            on_start: A function that is called for each pod that is started, with a sentence about the cost.

        Raises:
            JobError: The store is still down, or a pod cannot be started. The pod is then still kept.
        """
        record = self._job_folder.read()
        tokens = [run.token for run in reversed(record.kept_runs)] if record.has_ended else []
        for token in tokens:
            with self._job_folder.editing(self._clock, needs_lock=True) as edit:
                kept_pods = self._kept_pods(edit)
                kept_pods.tend()
                run = edit.record.kept_run(token)
                if run:
                    kept_pods.restart(run)
            if run and run.restarted:
                on_start(describe_restart(run))
            while run and run.restarted and self._clock.now() - run.restarted < 2 * RECOVERY_SECONDS:
                self._clock.sleep(self._poll_seconds)
                self.refresh()
                run = self._job_folder.read().kept_run(token)
            if run and run.kept:
                advice = run.setup_error or (
                    "Check that the pod's keys may write to the store, or start the pod in RunPod's console and copy "
                    "its output folder."
                )
                raise JobError("store", f"Pod {run.id} could not upload its saves, and is still kept. {advice}")

    def glimpse(self, out: Path | str | None = None) -> Glimpse:
        """Return the job's previews, curves and advice so far. The previews are downloaded to `<out>/<name>/`."""
        return read_glimpse(self.store(), self._own_files(), self._job_folder, self._folder_in(out))

    def log(self) -> str:
        """Return the job's log so far. On an endpoint, the log is updated only with each save."""
        if self._job_folder.read().where == "endpoint":
            if self.action == "generate" or not self._own_files().owns_log:
                return ""
            return self.store().read(LOG_KEY).get(LOG_KEY, b"").decode(errors="replace")
        log_file = self._job_folder.log_file
        if not log_file.exists():
            return ""
        return log_file.read_text(encoding="utf-8", errors="replace")

    def store(self) -> JobStore:
        """Return the job's folder in its store. It is opened on first use."""
        with self._store_lock:
            if self._store is None:
                self._store = self._services.open_store(self._store_access, self.name)
            return self._store

    def close(self) -> None:
        """Release the job's store. The job keeps running, and can still be used."""
        with self._store_lock:
            store = self._store
            self._store = None
        if store is not None:
            store.close()

    def remove_stray_pods(self, pods: list[Pod]) -> None:
        """Remove those of the pods that belong to ended runs of this job."""
        if stray_pods(self._job_folder.read(), pods):
            with self._job_folder.editing(self._clock) as edit:
                PodDriver(self._services, self._job_folder, edit, self.store).remove_stray_pods(pods)

    def _poll(self, *, may_start_run: bool) -> Status:
        with self._job_folder.editing(self._clock) as edit:
            record = edit.record
            if not record.has_ended:
                lifecycle = self._lifecycle(edit)
                # Several processes may follow one job. They share a poll that one of them has just made.
                is_fresh = 0 <= self._clock.now() - record.looked < self._poll_seconds / 2
                was_paused = record.state == "paused"
                if not is_fresh:
                    lifecycle.poll()
                # A job that this poll has paused waits for the next one, so that a follower sees why it paused.
                if may_start_run and was_paused:
                    lifecycle.start_run_if_needed()
                if record.state == "finished" and self.action == "train" and not record.is_shared:
                    sent_photos.forget_unless_at_hand(self._job_folder, record)
            self._kept_pods(edit).tend()
        return self._status_of(record)

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[Edit]:
        """Mark the job as cancelled, unless it has ended, and yield its record for further changes."""
        with contextlib.suppress(JobError):
            self._catch_up_if_ended()
        if not self._job_folder.read().has_ended:
            self._job_folder.note_cancel(self._clock.now())
        with self._job_folder.editing(self._clock) as edit:
            record = edit.record
            if not record.has_ended:
                record.stop_asked = record.stop_asked or self._clock.now()
                record.state = "stopping"
                record.looked = 0  # The next poll must not be skipped.
            yield edit

    def _catch_up_if_ended(self) -> None:
        """Learn whether another client has resumed or deleted the job. A poll of an ended job does not ask."""
        record = self._job_folder.read()
        if record.is_shared and record.has_ended:
            catch_up(self._services, self._job_folder, self.store)

    def _wait_for(self, condition: Callable[[Status], bool], timeout: float) -> Status:
        deadline = self._clock.monotonic() + timeout
        for status in self.follow():
            if condition(status):
                break
            if self._clock.monotonic() > deadline:
                raise TimeoutError(f"{self.name} is still {status.state}.")
        return status

    def _status_of(self, record: JobRecord, trouble: str | None = None) -> Status:
        return replace(status_of(record, self._clock.now(), trouble), job_id=self.id)

    def _driver(self, edit: Edit) -> Driver:
        return _DRIVERS[edit.record.where](self._services, self._job_folder, edit, self.store)

    def _lifecycle(self, edit: Edit) -> JobLifecycle:
        lifecycle = SharedLifecycle if edit.record.is_shared else _LIFECYCLES[self.action]
        return lifecycle(self._driver(edit))

    def _require_training(self) -> None:
        if self.action != "train":
            raise JobError(
                "invalid_request", f"{self.name} generates pictures, and trains nothing. Name a training job instead."
            )

    def _kept_pods(self, edit: Edit) -> KeptPods:
        return KeptPods(PodDriver(self._services, self._job_folder, edit, self.store))

    def _folder_in(self, out: Path | str | None) -> Path:
        if not out:
            return self.folder
        note_download_folder(self._job_folder, absolute_path(out) / self.name)
        return absolute_path(out) / self.name

    def _find_saves(self, own_files: OwnFiles) -> JobSaves:
        record = self._job_folder.read()
        result = newest_result(record, own_files, self.store())
        return saves.find_saves(record, own_files, self.store(), result, is_quick=False)

    def _settings(self, records: OwnRecords) -> JobSettings:
        return saves.with_absolute_weights(self.store().read_settings(records), self._job_folder.read())

    def _own_files(self) -> OwnFiles:
        self._require_training()
        return OwnFiles(self._job_folder.read(), self.store())


def end_job(services: Services, job_folder: JobFolder) -> None:
    """End a job at once, remove its pods, and wait until it has ended. Raise if it may still start or run."""
    with contextlib.closing(Job(services, job_folder)) as job:
        job.cancel(force=True)
        try:
            job.wait(_END_SECONDS)
        except TimeoutError:
            cause = job.refresh().trouble or job.status.detail
            raise JobError("conflict", f"{job.name} was not deleted, because it has not stopped. {cause}") from None
