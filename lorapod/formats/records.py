"""The JSON files that a job keeps in its store. Every later release must still be able to read them."""

import json
import logging
import math
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from lorapod.core.validation import is_oversized
from lorapod.formats.checkpoint import Fingerprint, require_known_format
from lorapod.formats.scores import Scores

log = logging.getLogger(__name__)

# Keys in a job's folder of the store.
RESULT_KEY = "result.json"
LOG_KEY = "log.txt"
RESUME_FOLDER = "resume"  # the folder for files that are only needed to resume
FINISHED_RESULT_KEY = (
    "resume/finished.json"  # a finished job's result, moved here when a run with more steps replaces it
)
CAPTIONS_KEY = "resume/captions.json"
ATTEMPT_PREFIX = "resume/attempt-"  # the prefix of the attempt records
INPUT_PREFIX = "resume/input-"  # the prefix of the files that a client uploads before it sends its request
OWNER_FILE = ".owner.json"  # in an output folder that is a working copy, and never in a store
DELETED = "deleted"  # the `ended` of the claim by which a deletion stops the job's workers

RECORD_FIELDS = {"format", "fingerprint", "sources", "settings", "scores"}  # of a stored result, which no caller gets

MAX_FENCE_SECONDS = 320
MAX_PROMPT_LENGTH = 500  # a record keeps this many characters of a preview's prompt
_LOST_AFTER_SECONDS = 180  # an attempt that has not been updated for this long counts as lost
# A caller may have written the store's content, and these keys decide where files are downloaded to.
_SafeKey = Annotated[str, Field(pattern=r"^(samples/)?[A-Za-z0-9][A-Za-z0-9._-]*$")]


class StoredLora(BaseModel):
    file: _SafeKey
    sha256: str
    bytes: int
    expert: str | None = None
    step: int | None = None


class StoredPreview(BaseModel):
    file: _SafeKey
    step: int
    prompt: str
    sha256: str | None = None


class StoredSave(BaseModel):
    """The LoRAs of one save, which have been verified and have reached the store."""

    step: int
    final: bool
    loras: list[StoredLora]
    first_loss: float | None = None
    last_loss: float | None = None
    picks: list[StoredLora] = []  # with validation, each expert's LoRA of the best checkpoint
    best_validation: float | None = None


class SavedLora(BaseModel):
    """One file of a save. If no record lists it, its checksum and size are not known until it is downloaded."""

    file: _SafeKey
    sha256: str | None = None
    bytes: int | None = None
    expert: str | None = None
    step: int
    folder: Annotated[str, Field(pattern=r"^(recovered/[^/]+/)?$", exclude=True)] = ""  # if a pod has recovered it

    @classmethod
    def of(cls, lora: StoredLora, step: int, folder: str = "") -> "SavedLora":
        """Convert a LoRA of the save at `step`. The best LoRA has an earlier step of its own."""
        return cls(**lora.model_dump() | {"step": lora.step or step, "folder": folder})

    @property
    def key(self) -> str:
        return self.folder + self.file


class Save(BaseModel):
    """An entry of a result's `saves`: the LoRAs of one step, one for each expert, and its previews' scores."""

    step: int
    loras: list[SavedLora]
    likeness: float | None = None
    copying: float | None = None
    drift: float | None = None


class StoredSettings(BaseModel):
    """What is needed to use a job's LoRAs. `run_state/job_settings.py` writes and explains it."""

    model: str
    process: dict[str, Any]
    withheld: list[str] = []
    has_pairs: bool
    has_own_prompts: bool
    previews_have_inputs: bool
    uses_builtin_trainer: bool


class StoredValidation(BaseModel):
    """The validation settings that a job ran with, and how much of the patience it has used."""

    every: int
    patience: int
    without_improvement: int | None = None  # validations in a row, at the last save. Format 1 lacks it

    @property
    def used_patience(self) -> int:
        """The highest patience with which a job that has stopped early would stop at the same step."""
        return max(self.patience, self.without_improvement or 0)


class StoredFailure(BaseModel):
    """One failure of the trainer, which counts towards the job's retry limit."""

    step: int  # the step that the trainer had reached
    setup: str  # a digest of the job, the GPU and the software; if any of them changes, the job may try again
    message: str


class VersionedRecord(BaseModel):
    """A JSON file that states its format, so that an older release can refuse a newer file.

    Each kind of record has its own number. A subclass whose fields have changed gives `format` a higher default.
    """

    indent: ClassVar[int | None] = 1  # None is several times faster, for a record that is written often
    format: int = 1

    @classmethod
    def newest_format(cls) -> int:
        return int(cls.model_fields["format"].default)

    def dump(self) -> bytes:
        """Return the record as JSON in the newest format, whichever format it was read from."""
        return json.dumps(self.model_dump() | {"format": self.newest_format()}, indent=self.indent).encode()


class StoredAttempt(VersionedRecord):
    """One worker's attempt at the job. Only that worker writes it, because not every store can compare and swap."""

    model_config = ConfigDict(allow_inf_nan=False)  # a cost of NaN would disable every spending limit
    format: int = 2  # format 1 lacks fence_seconds, disowned_previews, announced_save, loras, scores, settings
    id: str
    claim: int = 0  # its number among the attempts that have claimed the job's name; 0 until it claims it
    fingerprint: Fingerprint = {}
    from_step: int = 0
    prompts: list[str] = []
    disowned_previews: list[str] = []  # keys that were in the store at its claim, and are not part of the job
    updated: float = 0  # a Unix time, on its worker's clock
    fence_seconds: float = Field(default=0, le=MAX_FENCE_SECONDS)  # how long it uploads after a check of its claim
    beat_seconds: float = 0  # the time until the next update is due
    seconds: float = 0  # how long it had run at the last update
    usd_per_hour: float | None = None
    max_cost_usd: float | None = None
    ended: str | None = None  # a stop_reason or an error's code
    save: StoredSave | None = None
    announced_save: StoredSave | None = None  # the final save, noted before its upload. It may not have arrived
    loras: list[SavedLora] = []  # the job's LoRAs in the store, including those of earlier attempts
    temporary_steps: list[int] = []  # the steps of those that were saved only so that the job could resume
    scores: list[Scores] | None = None  # of the whole job so far; None until this attempt's trainer has saved
    settings: StoredSettings | None = None
    failures: list[StoredFailure] = []
    job_id: str | None = None  # lets a client recognise the attempts that it has started
    progress: dict[str, Any] = {}
    notice: str | None = None  # the id of the job's message on Discord

    @property
    def key(self) -> str:
        return f"{ATTEMPT_PREFIX}{self.id}.json"

    @property
    def rank(self) -> tuple[int, str]:
        """The sort key that puts attempts in the order of their claims. The id breaks a tie."""
        return self.claim, self.id

    def is_live(self, now: float) -> bool:
        """Return whether its worker still seems to be running at the Unix time `now`."""
        return not self.ended and now - self.updated < _LOST_AFTER_SECONDS

    @property
    def charged_seconds(self) -> float:
        """The time that counts as paid for. A lost attempt may have run until its next update was due."""
        if self.ended:
            return self.seconds
        return self.seconds + self.beat_seconds


class StoredResult(VersionedRecord):
    """The result of `train` without its links, and with a record of the job's inputs."""

    model_config = ConfigDict(extra="allow")
    format: int = 2  # format 1 lacks saves, scores and settings
    status: str
    fingerprint: Fingerprint
    sources: dict[str, str]  # digests of how the request named its data and its weights
    settings: StoredSettings | None = None  # also here, since a user may delete the attempts' records
    scores: list[Scores] = []  # for the same reason
    finished: bool = False
    steps_done: int = 0
    stop_reason: str | None = None
    validation: StoredValidation | None = None
    loras: list[StoredLora] = []
    last_loras: list[StoredLora] = []
    saves: list[Save] = []
    samples: list[StoredPreview] = []


class StoredCaptions(VersionedRecord):
    """The automatic captions, kept so that a resumed job trains on the same ones."""

    captions: dict[str, str] = {}  # by a digest of the file that each describes


class FolderOwner(VersionedRecord):
    """The job whose working copy an output folder is."""

    store: str = ""  # a digest of its store's address and account
    attempt: str = ""  # the id of the attempt that last took the folder
    fingerprint: Fingerprint = {}  # empty until the files of any other job have been set aside
    unproven_previews: list[str] = []  # the keys of previews that it found there, which may be another job's


_Record = TypeVar("_Record", bound=VersionedRecord)


def parse_record(record_type: type[_Record], key: str, files: dict[str, bytes]) -> _Record | None:
    """Parse the record under `key` in `files`. Return None if it is absent or damaged."""
    if key not in files:
        return None
    try:
        values: Any = json.loads(files[key])
        require_known_format(values["format"], record_type.newest_format(), key)
        if is_oversized(values, math.inf):
            raise ValueError("it is too deeply nested")
        return record_type.model_validate(values)
    except (ValueError, KeyError, TypeError, RecursionError):
        log.warning("%s in the store is damaged, and was ignored", key)
        return None
