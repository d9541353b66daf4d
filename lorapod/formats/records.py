"""The JSON files that a job keeps in its store. A later release must go on reading these."""

import json
import logging
import math
import time
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from lorapod.core.validation import is_oversized
from lorapod.formats.checkpoint import Fingerprint, require_known_format

log = logging.getLogger(__name__)
FORMAT = 1
RESULT = "result.json"
FINISHED = "resume/finished.json"  # a finished job's result, once a run with more steps has replaced it
CAPTIONS = "resume/captions.json"
ATTEMPT = "resume/attempt-"
INPUT = "resume/input-"  # what a client has sent ahead of its request
LOG = "log.txt"
LONGEST_PROMPT = 500
_SILENT_SECONDS = 180  # after which an attempt counts as lost
# A store's content may come from the caller, and decides where files are downloaded to.
_Key = Annotated[str, Field(pattern=r"^(samples/)?[A-Za-z0-9][A-Za-z0-9._-]*$")]
RESUME = "resume"  # the folder of what only going on needs


class StoredLora(BaseModel):
    file: _Key
    sha256: str
    bytes: int
    expert: str | None = None
    step: int | None = None


class StoredPreview(BaseModel):
    file: _Key
    step: int
    prompt: str
    sha256: str | None = None


class StoredSave(BaseModel):
    """LoRAs that have been checked, and have reached the store."""

    step: int
    final: bool
    loras: list[StoredLora]
    first_loss: float | None = None
    last_loss: float | None = None
    picks: list[StoredLora] = []  # with validation: each expert's lowest held-out loss
    best_validation: float | None = None


class StoredValidation(BaseModel):
    every: int
    patience: int


class Failure(BaseModel):
    step: int  # that the trainer had reached
    setup: str  # a digest of the job, the card and the software: with another, a job may try again
    message: str


class VersionedRecord(BaseModel):
    format: int = FORMAT

    def dump(self) -> bytes:
        return json.dumps(self.model_dump(), indent=1).encode()


class Attempt(VersionedRecord):
    """One worker's try at the job. Only that worker writes it, since not every store can compare and swap."""

    model_config = ConfigDict(allow_inf_nan=False)  # a spend of NaN would lift every cap
    id: str
    claim: int = 0  # its place among the attempts that took the name; 0 until it does
    fingerprint: Fingerprint = {}
    from_step: int = 0
    prompts: list[str] = []
    updated: float = 0
    beat_seconds: float = 0  # until the next update
    seconds: float = 0
    usd_per_hour: float | None = None
    max_cost_usd: float | None = None
    ended: str | None = None  # a stop_reason or an error's code
    save: StoredSave | None = None
    failures: list[Failure] = []
    job_id: str | None = None  # by which a client knows the attempts that it has started
    progress: dict[str, Any] = {}
    notice: str | None = None  # the id of the job's message on Discord

    @property
    def key(self) -> str:
        return f"{ATTEMPT}{self.id}.json"

    @property
    def rank(self) -> tuple[int, str]:
        return self.claim, self.id

    @property
    def is_live(self) -> bool:
        return not self.ended and time.time() - self.updated < _SILENT_SECONDS

    @property
    def charged_seconds(self) -> float:
        """One that was lost may have run until its next update was due."""
        return self.seconds + (0 if self.ended else self.beat_seconds)


class StoredResult(VersionedRecord):
    """The `train` result without its links, and what it was made from."""

    model_config = ConfigDict(extra="allow")
    status: str
    fingerprint: Fingerprint
    sources: dict[str, str]  # digests of how the request named its data and its weights
    finished: bool = False
    steps_done: int = 0
    stop_reason: str | None = None
    validation: StoredValidation | None = None
    loras: list[StoredLora] = []
    last_loras: list[StoredLora] = []
    samples: list[StoredPreview] = []


class StoredCaptions(VersionedRecord):
    captions: dict[str, str] = {}  # by a digest of what they describe


_Record = TypeVar("_Record", bound=VersionedRecord)


def parse(kind: type[_Record], key: str, files: dict[str, bytes]) -> _Record | None:
    """None if it is absent or damaged."""
    if key not in files:
        return None
    try:
        values: Any = json.loads(files[key])
        require_known_format(values["format"], FORMAT, key)
        if is_oversized(values, math.inf):
            raise ValueError("it is too deeply nested")
        return kind.model_validate(values)
    except (ValueError, KeyError, TypeError, RecursionError):
        log.warning("%s in the store is damaged, and was passed over", key)
        return None
