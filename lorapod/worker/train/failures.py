"""Giving up on a trainer that keeps failing at the same place."""

import lorapod
from lorapod.core.errors import JobError
from lorapod.formats.output_folder import checkpoints_among
from lorapod.formats.records import RESUME, Failure
from lorapod.preflight.validate import CheckedJob
from lorapod.run_state import fingerprint
from lorapod.worker.train.session import Attempt

MOST_FAILURES = 3
# A lost worker, a full disk or a broken host says nothing about the job.
_OF_THE_TRAINER = ("trainer", "out_of_memory", "diverged")


def setup_of(attempt: Attempt, job: CheckedJob) -> str:
    """Whatever a caller or an operator might change to cure a failure."""
    known = {key: value for key, value in attempt.ledger.own.fingerprint.items() if key != "captions"}
    sections = [job.block.get(section) for section in ("train", "model", "sample")]
    software = [lorapod.__version__, attempt.context.settings.ai_toolkit_dir]
    return fingerprint.digest([known, sections, software, attempt.record.gpu])[:16]


def note_failure(attempt: Attempt, error: JobError) -> None:
    if error.code in _OF_THE_TRAINER:
        message = attempt.context.redactor.text(str(error))[:1000]
        step = max(_progress(attempt), attempt.record.step.step if attempt.record.step else 0)
        attempt.ledger.own.failures.append(Failure(step=step, setup=attempt.setup, message=message))
        attempt.ledger.note_change()


def check_retry_limit(attempt: Attempt) -> None:
    """A failure is behind the job once a save has passed the step that it had reached."""
    ledger, step = attempt.ledger, _progress(attempt)
    failures = [
        f for a in (*ledger.others, ledger.own) for f in a.failures if f.setup == attempt.setup and f.step >= step
    ]
    if len(failures) >= MOST_FAILURES:
        raise JobError(
            "trainer",
            f"The trainer has failed {len(failures)} times with no save past step {failures[-1].step}, so the job "
            "has given up: change the request or the GPU, or to try it unchanged delete the attempt-*.json files in "
            f"its {RESUME}/ folder. The last failure: {failures[-1].message}",
        )


def _progress(attempt: Attempt) -> int:
    """The newest save's step, in the store or on this disk."""
    keys = [*attempt.ledger.keys, *(attempt.outputs.keys() if attempt.ledger.own.claim else [])]
    if attempt.context.settings.own_trainer:
        return max(checkpoints_among(keys), default=0)
    return max(filter(None, attempt.outputs.saves_among(keys)), default=0)
