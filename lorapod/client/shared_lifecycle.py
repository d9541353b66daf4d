"""The changes of state of a training job on an endpoint, which clients with different homes may share.

They agree through the store, in `formats/submission.py`'s records. A client reads those before it sends a run, and
writes one afterwards. It then reads them again, as does a client that has recorded a cancel. So of two clients that
act at the same moment, at least one sees the other, and cancels the run that should not be.
"""

import contextlib
import json
import uuid
from collections.abc import Callable
from typing import Any

from lorapod.client import sent_photos, submissions
from lorapod.client.drivers.base import Driver
from lorapod.client.drivers.endpoint import EndpointDriver
from lorapod.client.job_folders import JobFolder
from lorapod.client.job_records import JobRecord, JobRun
from lorapod.client.job_store import JobStore
from lorapod.client.lifecycle import JobLifecycle
from lorapod.client.own_files import result_from_save
from lorapod.client.services import Services
from lorapod.client.submissions import Submissions
from lorapod.core.errors import JobError
from lorapod.formats.submission import Ending, StoredError, Submission, SubmissionKey, inline_key, short_digest

_WRITE_SECONDS = 15
_TURN_SECONDS = 4  # A client that takes longer to send its run may have been killed.
_TURN_POLL_SECONDS = 0.25
_DELETED = "The job was deleted from its store."
_HAS_NO_REQUEST = "The store does not have its request, so only its sender can resume it."


class SharedLifecycle(JobLifecycle):
    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        record = self._record
        self._is_cancelling = bool(record.stop_asked) and not (record.has_ended or record.is_end_shared)
        self._next_number = 1

    def poll(self) -> None:
        """Poll the open run. The store is asked about other clients only if there is none, or there is news."""
        record = self._record
        run = record.open_run
        try:
            super().poll()
        finally:  # Other clients must learn of a cancel even while RunPod is down.
            with contextlib.suppress(JobError):  # A job can end while the store is down. No run starts then.
                self._share_what_is_due()
        if record.has_ended or record.open_run is not run:
            self._forget_photos()
        if record.state == "paused" and not self._driver.job_folder.read_requests().sent:
            assert record.result is not None
            self._mark_stopped(record.result["stop_reason"], record.result)
            record.detail += f" {_HAS_NO_REQUEST}"
            record.is_end_shared = True  # Its sender may go on.

    def catch_up(self) -> None:
        """Take over what other clients have done with the job, and poll it if it has not ended."""
        record = self._record
        if record.digest:
            self._read_others()
        if not record.has_ended:
            self.poll()
        elif self._has_unshared_ending():
            self._share_ending()
        self._forget_photos()

    def start_run_if_needed(self, *, is_first: bool = False) -> None:
        record = self._record
        if not self._may_start():
            return
        if not record.first_number:
            self._store_inline_dataset()
        turn = self._take_turn() if record.runs else None  # A first run has a rival only if it is submitted twice.
        try:
            self._read_others()
            if record.stop_asked:
                self.poll()
            super().start_run_if_needed(is_first=is_first)
            if not any(run.number >= record.first_number for run in record.runs):  # RunPod has refused the first.
                record.first_number = 0
            with contextlib.suppress(JobError):  # The next poll tries again.
                self._share_new_run()
        finally:
            if turn:
                self._remove(str(turn))
        if record.state == "failed" and record.has_inline_dataset and not record.submission_key:
            self._remove(inline_key(record.digest))  # The job was never sent.

    def _forget_photos(self) -> None:
        """Drop this computer's copy of the dataset if it is not needed. The job may end, or be deleted, unseen."""
        record = self._record
        if record.state == "finished" or record.is_deleted:
            sent_photos.forget_unless_at_hand(self._driver.job_folder, record)
        elif record.submission_key:
            sent_photos.forget_unless_at_hand(self._driver.job_folder, record, if_stored_in=self._driver.store)

    def _new_run(self) -> JobRun:
        run = super()._new_run()
        run.number = self._next_number
        run.share_at = run.sent
        self._record.first_number = self._record.first_number or run.number
        return run

    def _share_new_run(self) -> None:
        run = self._record.open_run
        if run and run.share_at:
            self._share_run(run)
        if self._record.stop_asked and self._record.open_run:
            super().poll()
        if self._has_unshared_ending():
            self._share_ending()

    def _share_what_is_due(self) -> None:
        record = self._record
        run = record.open_run
        is_run_due = bool(run and run.share_at and run.share_at <= self._clock.now())
        if not record.digest or (run and not is_run_due and not self._has_unshared_ending()):
            return
        if record.state == "finished" and not (record.stop_asked or any(each.share_at for each in record.runs)):
            return  # No run follows. A guard then needs no process for the store.
        if run and run.share_at:
            run.share_at = self._clock.now() + self._driver.services.settle_seconds
        self._read_others()
        if record.open_run and record.open_run is not run:
            try:
                super().poll()
            finally:
                self._share_what_is_due()
        else:
            self._share_new_run()

    def _share_run(self, run: JobRun) -> None:
        record = self._record
        run.share_at = self._clock.now() + self._driver.services.settle_seconds
        submission = submissions.submission_of(record, self._driver.job_folder.read_requests())
        key = str(submissions.key_of(submission))
        self._driver.store().put({key: submission.dump()}, seconds=_WRITE_SECONDS)
        self._read_others()

    def _has_unshared_ending(self) -> bool:
        record = self._record
        has_ending = bool(record.stop_asked) or record.state in ("stopped", "failed")
        return has_ending and bool(record.first_number and record.submission_key) and not record.is_end_shared

    def _share_ending(self) -> None:
        record = self._record
        result = record.result or {}
        ending = Ending()
        if record.state == "failed":
            ending.failure = StoredError.model_validate(result)
        elif record.state == "stopped":
            ending.stop_reason = result["stop_reason"]
        key = SubmissionKey(short_digest(record.digest), record.first_number, "end")
        self._driver.store().put({str(key): ending.dump()}, seconds=_WRITE_SECONDS)
        record.is_end_shared = True
        run = record.open_run
        self._read_others()
        if record.is_deleted:  # The deletion came just before the write.
            self._remove(str(key))
        if record.open_run and record.open_run is not run:
            self.poll()

    def _read_others(self) -> None:
        """Apply a deletion, a later run and an ending that the store shows."""
        record = self._record
        stored = Submissions(self._driver.store())
        if record.submission_key and not stored.has(record.submission_key):
            self._driver.store().require_visible()
            self._end_as_deleted(stored)
            return
        record.is_deleted = False
        keys = stored.of(record.digest, "run") + stored.of(record.digest, "end")
        self._next_number = 1 + max([0, *(key.number for key in keys), *(run.number for run in record.runs)])
        if not record.open_run:
            record.order = sum(key.kind == "run" for key in stored.keys)
        self._follow_newest_run(stored)
        ending = stored.ending(record.digest, record.first_number) if record.first_number else None
        if ending:
            self._apply(ending)

    def _follow_newest_run(self, stored: Submissions) -> None:
        record = self._record
        own_run = record.runs[-1] if record.runs else None
        own_key = own_run and str(SubmissionKey(short_digest(record.digest), own_run.number, "run", own_run.token))
        keys = stored.newest_keys(record.digest)
        if keys in ([], [record.submission_key]):
            return
        if keys != [own_key]:
            newest = stored.newest(record.digest)
            if not newest:  # The job is being deleted.
                return
            (key, submission), *rivals = newest
            if key == record.submission_key and key != own_key:
                return
            self._cancel_runs_but(submission, [rival.runs[-1].id for _, rival in rivals])
            if key != own_key:
                self._adopt(key, submission)
                return
        assert own_run and own_key
        record.submission_key = own_key
        own_run.share_at = None

    def _cancel_runs_but(self, submission: Submission, rival_ids: list[str | None]) -> None:
        """Cancel the rivals of a submission's run, and this client's own run if the submission does not know it."""
        own_run = self._record.open_run
        own_id = own_run and own_run.id
        queue = self._driver.services.queue(self._record.endpoint or "")
        for run_id in {*rival_ids, own_id} - {run.id for run in submission.runs}:
            if run_id:
                queue.cancel(run_id)

    def _adopt(self, key: str, submission: Submission) -> None:
        record = self._record
        job_folder = self._driver.job_folder
        requests = job_folder.read_requests()
        if requests.sent:
            changed = submissions.with_limits(requests, record, submission)
            if submission.params is not None:
                changed = submissions.with_links_and_metadata(changed, submission.params)
            if changed != requests:
                job_folder.write_requests(changed)
        if submission.first_number != record.first_number:  # Another client has resumed the job.
            record.is_end_shared = False
            if not self._is_cancelling:
                record.stop_asked = None
                job_folder.forget_cancel()
        elif not record.stop_asked:
            record.is_end_shared = False
        submissions.take_submission(record, key, submission, has_request=bool(requests.sent))

    def _apply(self, ending: Ending) -> None:
        record = self._record
        record.is_end_shared = True
        if record.open_run:
            if ending == Ending():
                record.stop_asked = record.stop_asked or self._clock.now()
        elif record.state in ("paused", "stopped") and ending.failure:
            record.state = "failed"
            record.result = ending.failure.model_dump()
            record.detail = ending.failure.error
        elif record.state in ("paused", "stopped"):
            self._mark_stopped(ending.stop_reason, record.result or self.result_without_run())

    def _end_as_deleted(self, stored: Submissions) -> None:
        """Stop the job for good, and remove what this client has written since the deletion."""
        record = self._record
        run = record.open_run
        if run:
            self._driver.stop(run, force=True)
            run.ended = self._clock.now()
            run.ready = None
        tokens = {run.token for run in record.runs}
        leftovers = [str(key) for key in stored.of(record.digest, "run") if key.token in tokens]
        if leftovers and run and run.share_at:
            self._remove(*leftovers, inline_key(record.digest))
        record.is_deleted = True
        record.is_end_shared = True
        if record.state != "finished":
            self._mark_stopped("terminated", result_from_save(record, None))
            record.detail = _DELETED

    def _take_turn(self) -> SubmissionKey | None:
        """Say that this client is about to send a run, and wait until no other is. Return the key that says so.

        Of several, all but the one with the lowest token step back, and wait for its run.
        """
        record = self._record
        store = self._driver.store()
        self._read_others()  # Nothing may be written for a job that was deleted.
        if not self._may_start():
            return None
        turn = SubmissionKey(short_digest(record.digest), self._next_number, "turn", uuid.uuid4().hex[:12])
        with contextlib.suppress(JobError):  # This computer's keys may only read.
            store.put({str(turn): b"{}"}, seconds=_WRITE_SECONDS)
            deadline = self._clock.monotonic() + _TURN_SECONDS
            while self._clock.monotonic() < deadline:
                stored = Submissions(store)
                rivals = [key for key in stored.of(record.digest, "turn") if key.number == turn.number and key != turn]
                if not rivals or any(key.number >= turn.number for key in stored.of(record.digest, "run")):
                    break
                if turn in stored.keys and any(rival.token < turn.token for rival in rivals):
                    self._remove(str(turn))
                self._clock.sleep(_TURN_POLL_SECONDS)
        return turn

    def _store_inline_dataset(self) -> None:
        """Copy a dataset that travels inside the request to the store, from where another client can send it."""
        requests = self._driver.job_folder.read_requests()
        files = requests.sent["params"].get("dataset_files")
        if files is None:
            return
        self._record.has_inline_dataset = True
        if submissions.may_store_request(requests):
            with contextlib.suppress(JobError):  # This computer's keys may only read.
                self._driver.store().put({inline_key(self._record.digest): json.dumps(files).encode()})

    def _remove(self, *keys: str) -> None:
        with contextlib.suppress(JobError):
            self._driver.store().put({}, keys, seconds=_WRITE_SECONDS)


def catch_up(
    services: Services, job_folder: JobFolder, store: Callable[[], JobStore], *, after_delivery: bool = False
) -> None:
    """Update the record of an endpoint's training job with what RunPod and other clients know.

    No further delivery comes for a run that has ended. So `after_delivery`, its worker's last save is not waited for,
    and a paused job is sent again.
    """
    with job_folder.editing(services.clock, needs_lock=after_delivery) as edit:
        driver = EndpointDriver(services, job_folder, edit, store)
        driver.waits_for_last_save = not after_delivery
        lifecycle = SharedLifecycle(driver)
        lifecycle.catch_up()
        if after_delivery:
            edit.record.next_try = min(edit.record.next_try, services.clock.now())
            lifecycle.start_run_if_needed()


def renew_links(services: Services, job_folder: JobFolder, params: dict[str, Any]) -> None:
    """Give the job's later runs the links of an equal request, as its own may expire."""
    with contextlib.suppress(JobError), job_folder.editing(services.clock):
        requests = job_folder.read_requests()
        renewed = submissions.with_links(requests, params) if requests.sent else requests
        if renewed != requests:
            job_folder.write_requests(renewed)


def remove_inline_dataset(store: JobStore, record: JobRecord) -> None:
    """Delete the copy of a fetched job's dataset, as `uploads.py` does for one that was too large for its request."""
    if record.is_fetched and record.has_inline_dataset:
        with contextlib.suppress(JobError):  # The next fetch tries again.
            stored = Submissions(store)
            if record.submission_key in stored.newest_keys(record.digest):  # No one has resumed the job.
                store.put({}, [inline_key(record.digest)])
