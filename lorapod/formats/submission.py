"""The records that clients keep in an endpoint job's store, so that any of them can take the job over.

A record is written once and never changed, because not every store can compare and swap. None has a path, a store's
address or a key that a reader uses: whoever can write to the store may have written it.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from lorapod.formats.records import INPUT_PREFIX, VersionedRecord

SUBMISSION_PREFIX = "resume/sent-"
RUNPOD_ID = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,127}$"
_DIGEST_LENGTH = 12
_KEY = re.compile(rf"{SUBMISSION_PREFIX}([0-9a-f]+)-(\d{{1,9}})-(?:(run|turn)-([0-9a-f]+)|end)\.json", re.ASCII)
_Hex = Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Limit = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def short_digest(digest: str) -> str:
    """Return the part of an offer's digest that tells its job's keys from those of other jobs of the name."""
    return digest[:_DIGEST_LENGTH]


def inline_key(digest: str) -> str:
    """Return the key for the copy of a dataset that travels inside the request."""
    return f"{INPUT_PREFIX}{short_digest(digest)}-inline.json"


@dataclass(frozen=True)
class SubmissionKey:
    """The name of a file about a job's run.

    The kind "run" holds a `Submission`, and "end" an `Ending`. A "turn" says that a client is about to send that run.
    """

    job: str  # the short digest
    number: int  # of the run, from 1
    kind: str
    token: str = ""

    @classmethod
    def parse(cls, key: str) -> Self | None:
        match = _KEY.fullmatch(key)
        return cls(match[1], int(match[2]), match[3] or "end", match[4] or "") if match else None

    def __str__(self) -> str:
        ending = f"{self.kind}-{self.token}" if self.token else self.kind
        return f"{SUBMISSION_PREFIX}{self.job}-{self.number}-{ending}.json"


class SentRun(BaseModel):
    """Those fields of a client's `JobRun` that other clients need."""

    token: _Hex
    number: Annotated[int, Field(ge=0)]
    sent: _Amount
    id: Annotated[str, Field(pattern=RUNPOD_ID)] | None
    earlier: list[str]
    from_step: int
    ended: _Amount | None
    fruitless: bool
    usd_per_hour: _Amount
    billed_seconds: _Amount
    request_digest: str | None
    timeout: _Limit | None


class SentQuote(BaseModel):
    seconds: _Amount
    usd_per_hour: _Amount | None
    parts: dict[str, _Amount]


class Submission(VersionedRecord):
    """A job as it was when a client had sent its latest run."""

    model_config = ConfigDict(allow_inf_nan=False)
    indent = None
    digest: _Hex
    order: int  # how many runs the name had before, whichever job they were of
    endpoint: str  # It is only compared with the reader's own.
    model: str
    created: float
    began: float
    first_number: Annotated[int, Field(ge=1)]  # of the first run since the job was last submitted or resumed
    runs: Annotated[list[SentRun], Field(min_length=1)]
    quote: SentQuote
    steps_total: Annotated[int, Field(ge=1)] | None
    max_cost_usd: _Limit | None
    default_cap_usd: _Limit | None
    max_seconds: _Limit
    has_own_max_seconds: bool
    has_inline_dataset: bool
    # These two may hold signed links, so a store that may be public gets neither.
    params: dict[str, Any] | None  # without `dataset_files`
    webhook: str | None


class StoredError(BaseModel):
    model_config = ConfigDict(extra="allow")
    status: Literal["error"]
    code: str
    error: str


class Ending(VersionedRecord):
    """Why no run may follow until the job is resumed. RunPod forgets a cancel or a failure after 30 minutes."""

    stop_reason: Literal["terminated", "cost_cap", "deadline"] = "terminated"
    failure: StoredError | None = None
