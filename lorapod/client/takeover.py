"""Finding an endpoint's job through its store, for a client whose home may not have it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from lorapod.client import submissions
from lorapod.client.job_folders import JobFolder, JobHistory
from lorapod.client.job_records import JobRecord, JobRequests, JobRun
from lorapod.client.job_store import JobStore
from lorapod.client.offer import Offer
from lorapod.client.offers.endpoint import choose_endpoint_store
from lorapod.client.own_files import as_result
from lorapod.client.services import Services
from lorapod.client.shared_lifecycle import catch_up
from lorapod.client.store_access import StoreAccess
from lorapod.client.submissions import Submissions
from lorapod.client.webhooks import text_at
from lorapod.config.request_fields import JobName
from lorapod.core.errors import JobError, Reason
from lorapod.core.file_names import disk_name
from lorapod.core.settings import absolute_path
from lorapod.core.validation import format_value
from lorapod.formats.pod_order import JobAction
from lorapod.formats.records import StoredAttempt
from lorapod.formats.request_digest import PROGRESS_KEY
from lorapod.formats.submission import RUNPOD_ID, Submission
from lorapod.run_state.fingerprint import differences, digest
from lorapod.runpod_api.http import RefusedError
from lorapod.runpod_api.rest import Endpoint

_JOB_NAME = TypeAdapter(JobName)
_OPEN_STATES = ("IN_QUEUE", "IN_PROGRESS", "RUNNING")


@dataclass(frozen=True)
class Site:
    """An endpoint's id and a store. They come from the caller, and never from a record or a delivery."""

    endpoint: str
    store: StoreAccess


def find_site(services: Services, endpoint: str, store: str | None) -> Site:
    """Look the endpoint up, and choose the store as `prepare` does."""
    if not endpoint.strip():
        raise JobError("invalid_request", "--endpoint is empty. Give the endpoint's name or id.")
    found = services.recent.get(("site", endpoint), lambda: _read_endpoint(services, endpoint.strip()))
    access, _ = choose_endpoint_store(services, found, store)
    return Site(found.id if found else endpoint.strip(), access)


def _read_endpoint(services: Services, id_or_name: str) -> Endpoint | None:
    """Return the endpoint, which need not have workers, or None if the key may only send jobs."""
    try:
        endpoint = services.rest.endpoint(id_or_name)
    except RefusedError as error:  # RunPod may refuse a name as a malformed id.
        if error.status in (401, 403):
            return None
        endpoint = None
    if endpoint is None:
        endpoint_id = services.rest.endpoint_id_of(id_or_name)
        endpoint = services.rest.endpoint(endpoint_id) if endpoint_id else None
    if endpoint is None:
        raise JobError("invalid_request", f"RunPod has no endpoint {id_or_name}. Check the id or name.")
    return endpoint


class JobSearch:
    """The search for one name's jobs. What it finds is added to the history. Close it after use."""

    def __init__(self, services: Services, site: Site, name: str) -> None:
        try:
            self._name = _JOB_NAME.validate_python(name)
        except ValidationError:
            raise JobError("invalid_request", f"{format_value(name)} is not the name of a job.") from None
        if disk_name(name) != name:
            raise JobError("invalid_request", f"Windows allows no folder named {name}. Use another computer.")
        self._services = services
        self._site = site
        self._history = JobHistory(services.home)
        self._store: JobStore = services.open_store(site.store, name)

    def close(self) -> None:
        self._store.close()

    def latest(self, *, ended_id: str | None = None) -> JobFolder:
        """Return the name's latest job. `ended_id` is a run that a worker may have refused before it wrote anything."""
        job_folder = self.find(ended_id=ended_id)
        if job_folder is None:
            raise JobError(
                "invalid_request",
                f"The store {self._site.store.url} has no job named {self._name}. Unless it was deleted, check the "
                "name and --store. A job that was sent without lorapod's client appears there once a worker has "
                "taken it.",
                Reason.NO_SUCH_JOB,
            )
        return job_folder

    def find(self, *, ended_id: str | None = None) -> JobFolder | None:
        """Do what `latest` does, but return None if there is no such job."""
        stored = Submissions(self._store)
        newest = stored.newest_of_each_job()
        sent_here = [entry for entry in newest if entry[1].endpoint == self._site.endpoint]
        found = max(sent_here, key=lambda entry: entry[1].order, default=None)
        attempts = self._store.attempts()
        if found and not _has_later_job(attempts, [submission for _, submission in newest], found[1]):
            return self._folder_for(stored, *found)
        if newest and not found:
            other = format_value(newest[0][1].endpoint)
            raise JobError("invalid_request", f"{self._name} was sent to the endpoint {other}. Pass it as --endpoint.")

        record = self._record_from_worker(attempts, ended_id)
        known = self._known_jobs()
        if record:
            for job_folder, each in known:
                is_same_run = record.open_run and record.open_run.id in each.worker_job_ids
                is_unshared = each.open_run and each.open_run.share_at  # The store may know only its earlier runs.
                if is_same_run or is_unshared or (each.state == "finished" and not record.runs):
                    return job_folder
            with self._history.locked_for_adding():
                return self._history.add(record, JobRequests())
        if known:
            return known[0][0]
        self._store.require_visible()
        return None

    def catch_up(self, job_folder: JobFolder, *, after_delivery: bool = False) -> None:
        catch_up(self._services, job_folder, lambda: self._store, after_delivery=after_delivery)

    def require_not_deleted(self, job_folder: JobFolder) -> None:
        """Raise if `catch_up` has found the job deleted, so that every server answers as one with an empty home."""
        if job_folder.read().is_deleted:
            message = f"{self._name} was deleted from {self._site.store.url}."
            raise JobError("invalid_request", message, Reason.NO_SUCH_JOB)

    def before_submit(self, offer: Offer, *, is_new_here: bool) -> str:
        """Bring the offer's job into the history if any client has sent it, and return its latest submission's key.

        Raises:
            JobError: RunPod has a run of another job of this name.
        """
        stored = Submissions(self._store)
        own = stored.newest(offer.digest)[:1]
        own_key = own[0][0] if own else ""
        if own and not offer.stored_result:
            self.catch_up(self._folder_for(stored, *own[0]))
        for job_folder, record in [] if is_new_here else self._known_jobs():
            if not (record.is_deleted or _is_still_stored(record, stored)):
                self.catch_up(job_folder)
        if offer.stored_result:
            return own_key

        run_ids = list(offer.unended_job_ids)
        run_ids += [submission.runs[-1].id or "" for _, submission in stored.newest_of_each_job()]
        known_ids = {run.id for _, record in self._known_jobs() for run in record.runs} if run_ids else set()
        queue = self._services.queue(self._site.endpoint)
        for run_id in sorted(set(run_ids) - known_ids):
            if re.fullmatch(RUNPOD_ID, run_id) and (queue.status(run_id) or {}).get("status") in _OPEN_STATES:
                raise JobError(
                    "conflict",
                    f"Another job named {self._name} is in progress. Follow or cancel it, as with `lorapod watch "
                    f"{self._name} --endpoint {self._site.endpoint}`, or choose another name.",
                )
        return own_key

    def _known_jobs(self) -> list[tuple[JobFolder, JobRecord]]:
        """Return this home's jobs of the name on the endpoint and in the store, latest first."""
        wanted = (self._site.endpoint, self._site.store.url)
        entries = reversed(self._history.named(self._name))
        return [entry for entry in entries if (entry[1].endpoint, entry[1].store.url) == wanted]

    def _folder_for(self, stored: Submissions, key: str, submission: Submission) -> JobFolder:
        with self._history.locked_for_adding():
            for job_folder, record in self._known_jobs():
                if record.digest == submission.digest and _is_still_stored(record, stored):
                    return job_folder
            record = new_record(self._services, self._site, self._name, submission.model)
            record.digest = submission.digest
            record.created = submission.created
            requests = submissions.requests_of(submission, record)
            submissions.take_submission(record, key, submission, has_request=bool(requests.sent))
            return self._history.add(record, requests)

    def _record_from_worker(self, attempts: Sequence[StoredAttempt], ended_id: str | None) -> JobRecord | None:
        """Build the record of a job that no client has recorded, such as a raw request's."""
        attempts = [attempt for attempt in attempts if re.fullmatch(RUNPOD_ID, attempt.job_id or "")]
        result = self._store.result()
        model = (result.model_extra or {}).get("model") if result else None
        record = new_record(self._services, self._site, self._name, model if isinstance(model, str) else "")
        if attempts:
            claims = sorted((attempt for attempt in attempts if attempt.claim), key=lambda attempt: attempt.rank)
            owner = (claims or attempts)[-1]
            own = [attempt for attempt in attempts if not differences(attempt.fingerprint, owner.fingerprint)]
            latest = owner if own[-1].claim or own[-1].ended else own[-1]
            record.model = str(owner.fingerprint.get("model") or record.model)
            record.runs = _runs_of([*(attempt for attempt in own if attempt.job_id != latest.job_id), latest], record)
            total = latest.progress.get("steps_total")
            record.steps_total = total if isinstance(total, int) else None
        elif result and result.finished:
            record.state = "finished"
            record.result = as_result(result)
        elif ended_id and self._is_own_failed_run(ended_id):
            record.runs = [adopted_run(ended_id, record.created)]
        else:
            return None
        return record

    def _is_own_failed_run(self, runpod_id: str) -> bool:
        """Only a failure counts. A run that succeeded has written to the store, so its job has been deleted since."""
        reply = ended_status(self._services, self._site, runpod_id)
        return reply.get("status") == "FAILED" and text_at(reply, "output", "job_name") == self._name


def ended_status(services: Services, site: Site, runpod_id: str) -> dict[str, object]:
    reply = services.queue(site.endpoint).status(runpod_id) or {}
    return {} if reply.get("status") in _OPEN_STATES else reply


def _is_still_stored(record: JobRecord, stored: Submissions) -> bool:
    return not record.submission_key or stored.has(record.submission_key)


def _has_later_job(attempts: Sequence[StoredAttempt], recorded: Sequence[Submission], latest: Submission) -> bool:
    """Tell whether a request that no client has recorded has claimed the name since the latest one that was."""
    claim = max((attempt for attempt in attempts if attempt.claim), key=lambda attempt: attempt.rank, default=None)
    if claim is None or claim.id in latest.runs[-1].earlier:
        return False
    runs = [run for submission in recorded for run in submission.runs]
    return not any(run.id == claim.job_id or run.request_digest == claim.progress.get(PROGRESS_KEY) for run in runs)


def _runs_of(attempts: Sequence[StoredAttempt], record: JobRecord) -> list[JobRun]:
    """Return a run for each of RunPod's jobs among the attempts. The last is left open, for a poll to settle."""
    runs: dict[str, JobRun] = {}
    for attempt in attempts:
        assert attempt.job_id
        run = runs.setdefault(attempt.job_id, adopted_run(attempt.job_id, record.created))
        run.usd_per_hour = attempt.usd_per_hour or 0
        if attempt.job_id != attempts[-1].job_id:
            run.billed_seconds += attempt.charged_seconds
            run.ended = record.created
    return list(runs.values())


def adopted_run(runpod_id: str, now: float) -> JobRun:
    return JobRun(token=digest(runpod_id)[:12], sent=now, id=runpod_id, is_adopted=True)


def new_record(services: Services, site: Site, name: str, model: str, action: JobAction = "train") -> JobRecord:
    now = services.clock.now()
    return JobRecord(
        action=action,
        name=name,
        model=model,
        where="endpoint",
        endpoint=site.endpoint,
        store=site.store,
        out=str(absolute_path("output")),
        created=now,
        began=now,
    )
