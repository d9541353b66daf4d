"""The changes of state of a job that generates. It has one run, since a second would pay for the same pictures."""

import contextlib
import uuid

from lorapod.client.job_records import JobRun
from lorapod.client.lifecycle import JobLifecycle
from lorapod.client.stored_pictures import StoredPictures, remove_uploads
from lorapod.core.errors import JobError
from lorapod.core.results import Result


class GenerationLifecycle(JobLifecycle):
    def poll(self) -> None:
        super().poll()
        self._remove_uploads_if_ended()

    def start_run_if_needed(self, *, is_first: bool = False) -> None:
        super().start_run_if_needed(is_first=True)
        self._remove_uploads_if_ended()

    def result_without_run(self) -> Result:
        """Return a result with no pictures. `Job.fetch` looks for those that a lost worker has stored."""
        record = self._record
        return {
            "status": "success",
            "model": record.model,
            "images": [],
            "images_total": record.steps_total,
            "sheet": None,
            "finished": False,
            "stop_reason": "terminated",
            "warnings": [],
        }

    def _new_run(self) -> JobRun:
        driver = self._driver
        run = JobRun(token=uuid.uuid4().hex[:12], sent=self._clock.now())
        # If RunPod's reply is lost, the result is found by the request. Without a seed, each request gets its own.
        if (
            self._record.where == "endpoint"
            and driver.job_folder.read_requests().asked["params"].get("seed") is not None
        ):
            with contextlib.closing(StoredPictures(driver.services, driver.job_folder, self._record)) as stored:
                run.earlier = stored.folders_of_equal_requests()
        return run

    def _resumes_after(self, worker_reason: str) -> bool:
        return False

    def _pause_or_fail(self, run: JobRun, result: Result, cause: str, *, at_deadline: bool) -> None:
        message = f"{cause or 'The worker was shut down.'} Nothing more was started. Send the request again."
        self._mark_failed(JobError("trainer" if self._record.where == "local" else "runpod", message))

    def _remove_uploads_if_ended(self) -> None:
        record = self._record
        if record.has_ended and remove_uploads(self._driver.services, record.store, record.uploads):
            record.uploads = []
