"""A submitted job, as a user of the client controls it."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lorapod.client.download import pull
from lorapod.client.drivers.base import Driver
from lorapod.client.drivers.endpoint import EndpointDriver
from lorapod.client.drivers.local import LocalDriver
from lorapod.client.drivers.pod import PodDriver
from lorapod.client.job_records import JobFolder, JobRecord
from lorapod.client.job_store import JobStore
from lorapod.client.lifecycle import JobLifecycle
from lorapod.client.progress import Glimpse, read_glimpse
from lorapod.client.resume import quote_remaining, reopen_job, require_own_job
from lorapod.client.services import Services
from lorapod.client.status import Status, status_of
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.core.settings import absolute_path
from lorapod.formats.records import LOG_KEY
from lorapod.runpod_api.http import RefusedError
from lorapod.runpod_api.rest import Pod

_DRIVERS: dict[str, type[Driver]] = {"local": LocalDriver, "endpoint": EndpointDriver, "pod": PodDriver}
_LOCAL_POLL_SECONDS = 0.25


class Job:
    """A submitted job. Get one from `Client.submit`, `Client.job` or `Client.jobs`.

    Its state is kept in a folder under `LORAPOD_HOME`, so several processes can follow or control the same job, and
    the job keeps running when the process that submitted it exits.

    Attributes:
        name: The job's name, which is also the name of its folder in the store and in the output folder.
        id: An id that is unique on this computer. Several jobs may have the same name.
    """

    def __init__(self, services: Services, job_folder: JobFolder) -> None:
        record = job_folder.read()
        self.name = record.name
        self.id = job_folder.path.name
        self._services = services
        self._clock = services.clock
        self._job_folder = job_folder
        self._store_access = record.store
        self._store: JobStore | None = None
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
        return self._wait_for(lambda status: status.state == "running" or status.has_ended, timeout)

    def wait(self, timeout: float = math.inf) -> Status:
        """Follow the job until it has ended, and return its last status. A failed job is returned, not raised.

        Raises:
            TimeoutError: `timeout` seconds have passed. The job is not stopped.
        """
        return self._wait_for(lambda status: status.has_ended, timeout)

    def cancel(self, *, force: bool = False) -> Status:
        """Ask the job to save and stop. This does not wait for the save: call `wait` for that.

        The pods in `Status.kept_pods` are removed too, with their volumes.

        Args:
            force: End the job at once, without a last save. On an endpoint the worker may still save.
        """
        with self._job_folder.editing() as record:
            for run in record.runs:
                if run.kept and run.id:
                    self._services.rest.delete_pod(run.id)
                    run.kept = False
            if not record.has_ended:
                record.stop_asked = record.stop_asked or self._clock.now()
                record.state = "stopping"
                record.looked = 0  # The poll below must not be skipped.
                self._job_folder.write(record)
                open_run = record.open_run
                if open_run and force:
                    open_run.told_to_stop = self._driver(record).stop(open_run, force=True)
        return self.advance()

    def quote_resume(self, steps: int | None = None) -> dict[str, Any]:
        """Estimate the `seconds`, `usd` and `usd_per_hour` of resuming the job up to `steps` total steps.

        Raises:
            JobError: Another computer started the job.
        """
        record = self._job_folder.read()
        require_own_job(record)
        return quote_remaining(record, self._status_of(record).step, steps)

    def resume(self, *, steps: int | None = None, max_cost_usd: float | None = None) -> Status:
        """Restart an ended job from its last checkpoint. Remote jobs are billed again from here on.

        A job that has not ended is left as it is.

        Args:
            steps: The new total of steps. A finished job needs more steps than it had.
            max_cost_usd: The new spending cap for the whole job. A job that stopped at its cap needs a higher one.

        Raises:
            JobError: The job needs more steps or a higher cap, another computer started it, or it cannot start.
        """
        require_own_job(self._job_folder.read())
        with self._job_folder.editing() as record:
            if not record.has_ended:
                return self._status_of(record)
            reopen_job(self._job_folder, record, steps=steps, max_cost_usd=max_cost_usd, now=self._clock.now())
        return self.start()

    def start(self) -> Status:
        """Start the first run after the job was recorded or resumed, and raise if it cannot start.

        `Client.submit` and `resume` call this.
        """
        with self._job_folder.editing() as record:
            JobLifecycle(self._driver(record)).start_run_if_needed(is_first=True)
        if record.state == "failed" and record.result:
            error = JobError(record.result["code"], record.result["error"])
            error.job_name = self.name
            raise error
        return self._status_of(record)

    def fetch(self, out: Path | str | None = None, on_file: Callable[[str], None] = lambda name: None) -> Result:
        """Download the job's files to `<out>/<name>/`, and return its `train` result with their local paths.

        For a job that is still running or has failed, this is its newest save. The result's `loras` is empty if
        nothing has been saved yet.

        Args:
            out: The output folder. The default is the one that the job was prepared with.
            on_file: A function that is called with a description of each download before it starts.

        Raises:
            JobError: The store cannot be read, a LoRA is missing or damaged, or the folder cannot be written.
        """
        record = self._job_folder.read()
        result = self._newest_result(record)
        if record.where == "pod":
            cost = (result.get("cost") or {}) | {"pod_usd": self._status_of(record).usd}
            result = result | {"cost": cost}
        local_result = pull(self.store(), result, absolute_path(out or record.out) / self.name, on_file)
        with self._job_folder.editing() as current:
            # The job may have finished, or been resumed, during the download.
            current.is_fetched = record.state == "finished" and current.state == "finished"
        return local_result

    def glimpse(self, out: Path | str | None = None) -> Glimpse:
        """Return the job's previews and curves so far. The previews are downloaded to `<out>/<name>/`."""
        folder = absolute_path(out) / self.name if out else self.folder
        return read_glimpse(self.store(), self._job_folder, folder)

    def log(self) -> str:
        """Return the job's log so far. On an endpoint, the log is updated only with each save."""
        if self._job_folder.read().where == "endpoint":
            return self.store().read(LOG_KEY).get(LOG_KEY, b"").decode(errors="replace")
        log_file = self._job_folder.log_file
        if not log_file.exists():
            return ""
        return log_file.read_text(encoding="utf-8", errors="replace")

    def store(self) -> JobStore:
        """Return the job's folder in its store. It is opened on first use."""
        if self._store is None:
            self._store = self._services.open_store(self._store_access, self.name)
        return self._store

    def close(self) -> None:
        """End the helper process that talks to the job's store. The job keeps running, and can still be used."""
        store = self._store
        self._store = None
        if store is not None:
            store.close()

    def remove_stray_pods(self, pods: list[Pod]) -> None:
        """Remove those of the pods that belong to ended runs of this job."""
        driver = self._driver(self._job_folder.read())
        if isinstance(driver, PodDriver):
            driver.remove_stray_pods(pods)

    def _poll(self, *, may_start_run: bool) -> Status:
        with self._job_folder.editing() as record:
            if record.has_ended:
                return self._status_of(record)
            lifecycle = JobLifecycle(self._driver(record))
            # Several processes may follow one job. They share a poll that one of them has just made.
            is_fresh = 0 <= self._clock.now() - record.looked < self._poll_seconds / 2
            was_paused = record.state == "paused"
            if not is_fresh:
                lifecycle.poll()
            # A job that this poll has paused waits for the next one, so that a follower sees why it paused.
            if may_start_run and was_paused:
                lifecycle.start_run_if_needed()
        return self._status_of(record)

    def _wait_for(self, condition: Callable[[Status], bool], timeout: float) -> Status:
        deadline = self._clock.monotonic() + timeout
        for status in self.follow():
            if condition(status):
                break
            if self._clock.monotonic() > deadline:
                raise TimeoutError(f"{self.name} is still {status.state}.")
        return status

    def _newest_result(self, record: JobRecord) -> Result:
        """Return the job's own result if it has LoRAs. Otherwise return the newest result or save in the store."""
        own_result = record.result if record.state in ("finished", "stopped") else None
        if own_result and own_result["loras"]:
            return own_result
        stored_result = self.store().result() or {}
        newest = JobLifecycle(self._driver(record)).result_from_newest_save()
        if stored_result.get("steps_done", -1) >= newest["steps_done"]:
            newest = stored_result
        if own_result and not newest["loras"]:
            return own_result
        return newest

    def _status_of(self, record: JobRecord, trouble: str | None = None) -> Status:
        return status_of(record, self._clock.now(), trouble)

    def _driver(self, record: JobRecord) -> Driver:
        return _DRIVERS[record.where](self._services, self._job_folder, record, self.store)
