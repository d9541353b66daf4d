"""What every store does. One store object holds the files of one job, by their paths below `<store>/<name>/`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

THREADS = 8
FULL = "free some space there, or choose another store"
WORKERS = "the worker's"
Files = Mapping[str, Path | bytes]


@dataclass(frozen=True, kw_only=True)
class S3Account:
    """A job's own keys, in place of the worker's AWS_* settings."""

    key_id: str = field(repr=False)
    secret: str = field(repr=False)
    endpoint: str | None
    public_only: bool


@dataclass(frozen=True, kw_only=True)
class StoreLocation:
    kind: Literal["folder", "s3", "hf"]
    root: str  # a folder, a bucket or a repo
    prefix: str = ""  # below a bucket or a repo: empty, or ending in "/"
    account: S3Account | None = None
    private: bool = True  # for a repo that has yet to be made
    is_seen_from_client: bool = False  # errors then name this computer's keys, not the worker's

    def __str__(self) -> str:
        return self.root if self.kind == "folder" else f"{self.kind}://{self.root}/{self.prefix}".rstrip("/")


class StoreError(Exception):
    """`cause` and `fix` are parts of a sentence. With no fix, the trouble may pass by itself."""

    def __init__(self, cause: str, fix: str | None = None, retry_after: float = 0) -> None:
        super().__init__(cause, fix, retry_after)
        self.cause, self.fix, self.retry_after = " ".join(cause.split())[:300], fix, retry_after


class Store(Protocol):
    """Every call may be repeated. It raises StoreError, or OSError for a fault of this machine's own disk."""

    def prepare(self) -> list[str]:
        """Make what must exist before the first `put`. Returns warnings."""

    def keys(self, folder: str, deep: bool = False) -> list[str]:
        """The files directly in `folder`, or at any depth; "" is the top."""

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Small files. Those that do not exist are left out."""

    def get(self, files: Mapping[str, Path]) -> list[str]:
        """Download each to its path, whole or not at all. Returns the keys that exist."""

    def put(self, files: Files, outdated: Sequence[str]) -> None:
        """A reader sees each file whole or not at all. `outdated` is pruned once all have arrived."""

    def links(self, keys: Sequence[str]) -> dict[str, str]:
        """Empty where the store cannot make any."""

    def tidy(self) -> None:
        """Free what unfinished uploads have left."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that a library has wrapped in it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
