"""`JobError`, the only exception that reaches a caller, and the conversion of other exceptions to it."""

import enum
import errno
from typing import Any, Literal

from lorapod.core.advice import key_or_label, param_name

ErrorCode = Literal[
    "invalid_request",
    "dataset",
    "weights",
    "out_of_memory",
    "diverged",
    "disk_full",
    "store",
    "conflict",
    "gpu",
    "trainer",
    "runpod",  # only a client reports this one
]

DISK_FULL = (
    "The disk is full. Free some space (the cleanup action removes caches), give the worker a larger "
    "disk, or choose another output_path."
)
# Rust and C++ libraries report these errors as text, not as an OSError.
_DISK_FULL_TEXTS = ("No space left on device", "Disk quota exceeded", "not enough space on the disk")


class Reason(enum.StrEnum):
    """A cause that code acts on, where the error's code is too coarse. No code may decide by a message's words."""

    GPU_OUT_OF_MEMORY = "gpu_out_of_memory"
    LORA_NOT_STORED = "lora_not_stored"  # the only copy is on the worker's disk
    NO_SUCH_JOB = "no_such_job"  # only a client reports this one


class JobError(Exception):
    """A failure whose message names the cause and the fix."""

    def __init__(self, code: ErrorCode, message: str, reason: Reason | None = None) -> None:
        super().__init__(message)
        self.code: ErrorCode = code
        self.reason = reason
        self.job_name: str | None = None
        self.files: list[dict[str, Any]] = []  # the dataset's bad files, as a failure lists them
        self.dataset_report: dict[str, Any] | None = None  # from `inspect`: the report on the other files

    def __reduce__(self) -> tuple[Any, ...]:
        return JobError, (self.code, str(self), self.reason), self._details()

    def followed_by(self, sentence: str) -> "JobError":
        """Return the same failure with one more sentence in its message."""
        error = JobError(self.code, f"{self} {sentence}", self.reason)
        vars(error).update(self._details())
        return error

    def _details(self) -> dict[str, Any]:
        return {"job_name": self.job_name, "files": self.files, "dataset_report": self.dataset_report}


def gpu_out_of_memory() -> JobError:
    sizes = f"{param_name('resolution')}, {param_name('batch_size')} or {param_name('num_frames')}"
    message = f"The GPU ran out of memory. Lower {sizes}, or use a GPU with more VRAM."
    return JobError("out_of_memory", message, Reason.GPU_OUT_OF_MEMORY)


def out_of_ram_message() -> str:
    sizes = f"{key_or_label('resolution')}, {key_or_label('batch_size')} or {key_or_label('num_frames')}"
    return f"The machine ran out of RAM. Use a worker with more memory, or lower {sizes}."


def mentions_full_disk(text: str) -> bool:
    """Return whether a library's error text or a process's output reports a full disk."""
    return any(phrase in text for phrase in _DISK_FULL_TEXTS)


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return mentions_full_disk(str(error))


def as_job_error(
    error: Exception, code: ErrorCode = "trainer", traceback_hint: str = "The log has the traceback."
) -> JobError:
    """Convert any exception to a JobError. `code` is used when the cause is not a known one."""
    if isinstance(error, JobError):
        return error
    if is_disk_full(error):
        return JobError("disk_full", DISK_FULL)
    if isinstance(error, MemoryError):
        return JobError("out_of_memory", out_of_ram_message())
    return JobError(code, f"Unexpected {type(error).__name__}: {error}. {traceback_hint}")


def join_problems(problems: list[str], limit: int = 10, *, more: int = 0) -> str:
    """Join the first `limit` sentences into one message, and say how many are left out.

    `more` is the number of further problems, for which the caller has written no sentence.
    """
    message = " ".join(problems[:limit])
    left_out = len(problems[limit:]) + more
    if left_out:
        message += f" And {left_out} more."
    return message
