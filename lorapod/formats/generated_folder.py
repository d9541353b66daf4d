"""Where the files of a `generate` request go in a store. No job's own files are ever in such a folder."""

import hashlib
from dataclasses import dataclass
from typing import Self

from lorapod.formats.records import RESULT_KEY

# The folder in a store for requests that have no `name`, and for the files that clients upload for any request. No
# job's name can start like this.
SHARED_NAME = "_generated"
JOB_PREFIX = "generated/"  # of every key that a request with a `name` writes in that job's folder
SHEET_FILE = "sheet.jpg"
RESULT_FORMAT = 1  # of the stored result


@dataclass(frozen=True)
class GeneratedFolder:
    """`<store>/<name>/generated/<id>/` for a job's pictures, and `<store>/_generated/<id>/` for all others."""

    name: str  # of the folder at the top of the store
    id: str

    @classmethod
    def of(cls, name: str | None, request_digest: str, job_id: str) -> Self:
        """Name a request's folder. A retry gets the same one, and a client that lost the job id knows its start."""
        return cls(name or SHARED_NAME, f"{request_digest[:8]}-{hashlib.sha256(job_id.encode()).hexdigest()[:12]}")

    @property
    def prefix(self) -> str:
        """The start of every key in the folder."""
        return f"{self.id}/" if self.name == SHARED_NAME else f"{JOB_PREFIX}{self.id}/"

    @property
    def result_key(self) -> str:
        return self.prefix + RESULT_KEY
