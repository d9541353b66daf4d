"""Reading a job's submissions from its store, and converting them to and from this computer's record."""

import json
from typing import Any

from lorapod.client.job_records import JobRecord, JobRequests, JobRun
from lorapod.client.job_store import JobStore
from lorapod.client.webhooks import check_webhook
from lorapod.config.request import parse_request
from lorapod.core.errors import JobError
from lorapod.formats.records import parse_record
from lorapod.formats.submission import (
    SUBMISSION_PREFIX,
    Ending,
    SentQuote,
    SentRun,
    Submission,
    SubmissionKey,
    inline_key,
    short_digest,
)


class Submissions:
    """What clients have recorded under a name, at the time when this object was made."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self.keys = list(filter(None, map(SubmissionKey.parse, store.keys(f"{SUBMISSION_PREFIX}*"))))

    @property
    def jobs(self) -> set[str]:
        """The short digests of the jobs that were sent under the name."""
        return {key.job for key in self.keys if key.kind == "run"}

    def has(self, key: str) -> bool:
        return SubmissionKey.parse(key) in self.keys

    def of(self, digest: str, kind: str) -> list[SubmissionKey]:
        return [key for key in self.keys if (key.job, key.kind) == (short_digest(digest), kind)]

    def newest_keys(self, digest: str) -> list[str]:
        """Return the keys of a job's latest run. There are several if clients have sent it at the same moment."""
        keys = self.of(digest, "run")
        number = max((key.number for key in keys), default=0)
        return [str(key) for key in keys if key.number == number]

    def newest(self, digest: str) -> list[tuple[str, Submission]]:
        """Read those records. The first is the one that counts, and the others' runs are to be cancelled."""
        files = self._store.read(*self.newest_keys(digest))
        found = []
        for key in files:
            submission = parse_record(Submission, key, files)
            if submission is None or str(key_of(submission)) != key:  # Without it, a second run might be sent.
                raise JobError("store", f"The job's {key} in {self._store.location} is damaged. Delete that file.")
            found.append((key, submission))
        # A run whose id was lost cannot be cancelled, so it wins.
        return sorted(found, key=lambda entry: (entry[1].runs[-1].id is not None, entry[0]))

    def newest_of_each_job(self) -> list[tuple[str, Submission]]:
        return [entry for job in sorted(self.jobs) for entry in self.newest(job)[:1]]

    def ending(self, digest: str, first_number: int) -> Ending | None:
        """Return how the job was ended since the run of that number. A damaged record counts as a cancel."""
        keys = [str(key) for key in self.of(digest, "end") if key.number >= first_number]
        if not keys:
            return None
        return parse_record(Ending, keys[0], self._store.read(keys[0])) or Ending()


def key_of(submission: Submission) -> SubmissionKey:
    run = submission.runs[-1]
    return SubmissionKey(short_digest(submission.digest), run.number, "run", run.token)


def may_store_request(requests: JobRequests) -> bool:
    """Tell whether the store has been checked to be private, so that it may hold links and photos."""
    return not requests.sent["params"].get("allow_public_store")


def submission_of(record: JobRecord, requests: JobRequests) -> Submission:
    params = requests.sent["params"]
    is_private = may_store_request(requests)
    return Submission(
        digest=record.digest,
        order=record.order,
        endpoint=record.endpoint or "",
        model=record.model,
        created=record.created,
        began=record.began,
        first_number=record.first_number,
        runs=[SentRun.model_validate(run.model_dump()) for run in record.runs],
        quote=SentQuote.model_validate(record.quote),
        steps_total=record.steps_total,
        max_cost_usd=record.max_cost_usd,
        default_cap_usd=record.default_cap_usd,
        max_seconds=params["max_seconds"],
        has_own_max_seconds=bool((requests.asked.get("params") or {}).get("max_seconds")),
        has_inline_dataset=record.has_inline_dataset,
        params={key: value for key, value in params.items() if key != "dataset_files"} if is_private else None,
        webhook=record.webhook if is_private else None,
    )


def requests_of(submission: Submission, record: JobRecord) -> JobRequests:
    """Return the request of a job that another client has sent. Its name and its store are the reader's own."""
    if submission.params is None:
        return JobRequests()
    params = submission.params | {"name": record.name, "store": record.store.url} | _limits(submission)
    sent = {"model": submission.model, "params": params}
    parse_request(sent, {})
    asked_params = {key: value for key, value in params.items() if key != "max_seconds"}
    return JobRequests(asked=sent if submission.has_own_max_seconds else sent | {"params": asked_params}, sent=sent)


def with_limits(requests: JobRequests, record: JobRecord, submission: Submission) -> JobRequests:
    """Return the request with the limits that another client may have changed by resuming the job."""
    params = requests.sent["params"] | _limits(submission)
    if submission.steps_total != record.steps_total:
        params["steps"] = submission.steps_total
    return requests.model_copy(update={"sent": requests.sent | {"params": params}})


def with_links_and_metadata(requests: JobRequests, params: dict[str, Any]) -> JobRequests:
    """Return the request with what a later submit of the same job may have renewed: signatures, and the metadata."""
    renewed = {key: value for key, value in requests.sent["params"].items() if key != "metadata"}
    if params.get("metadata") is not None:
        renewed["metadata"] = params["metadata"]
    return with_links(requests.model_copy(update={"sent": requests.sent | {"params": renewed}}), params)


def with_links(requests: JobRequests, params: dict[str, Any]) -> JobRequests:
    """Return the request with the datasets of an equal one, whose lists of links may have been signed again."""
    own = requests.sent["params"]
    sources = {key: params[key] for key in ("dataset_path", "datasets") if key in own and key in params}
    return requests.model_copy(update={"sent": requests.sent | {"params": own | sources}})


def take_submission(record: JobRecord, key: str, submission: Submission, *, has_request: bool) -> None:
    """Make the record follow the submission's latest run."""
    if submission.webhook:
        check_webhook(submission.webhook, record.endpoint)
    billed_seconds = {run.token: run.billed_seconds for run in record.runs}
    record.runs = [JobRun(**run.model_dump(), is_adopted=True) for run in submission.runs]
    for run in record.runs:
        run.billed_seconds = max(run.billed_seconds, billed_seconds.get(run.token, 0))
    record.runs[-1].ended = None
    record.submission_key = key
    record.first_number = submission.first_number
    record.began = submission.began
    record.quote = submission.quote.model_dump() if has_request else {}  # A job with no quote cannot be resumed.
    record.steps_total = submission.steps_total
    record.max_cost_usd = submission.max_cost_usd
    record.default_cap_usd = submission.default_cap_usd
    record.has_inline_dataset = submission.has_inline_dataset
    record.webhook = submission.webhook or record.webhook
    if submission.params is not None:
        record.metadata = submission.params.get("metadata")
    record.state = "queued"
    record.detail = ""
    record.result = None
    record.next_try = 0
    record.is_fetched = False


def read_inline_dataset(store: JobStore, record: JobRecord) -> Any:
    """Return the `dataset_files` that another client has sent. They are not kept on this computer."""
    key = inline_key(record.digest)
    try:
        return json.loads(store.read(key)[key])
    except (KeyError, ValueError, RecursionError):
        raise missing_dataset_error(record) from None


def missing_dataset_error(record: JobRecord) -> JobError:
    return JobError(
        "dataset",
        f"The store no longer has the files that were sent with {record.name}. Submit the job again with its dataset "
        "and the same name, and it resumes.",
    )


def _limits(submission: Submission) -> dict[str, float]:
    limits = {"max_cost_usd": submission.max_cost_usd, "max_seconds": submission.max_seconds}
    return {key: value for key, value in limits.items() if value is not None}
