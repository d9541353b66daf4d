"""The interface that every store implements, and the types that describe a store and its failures."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from lorapod.core.errors import is_disk_full

THREADS = 8  # how many files a store transfers at once
Files = Mapping[str, Path | bytes]  # key -> a local file, or the content itself


@dataclass(frozen=True, kw_only=True)
class S3Account:
    """A job's own S3 keys, which replace the worker's AWS_* settings."""

    key_id: str = field(repr=False)
    secret: str = field(repr=False)
    endpoint: str | None  # None for AWS
    public_only: bool  # refuse to connect to private addresses
    is_volume: bool = False  # the endpoint is RunPod's S3 API for network volumes, whatever its address


@dataclass(frozen=True, kw_only=True)
class StoreLocation:
    kind: Literal["folder", "s3", "hf"]
    root: str  # a folder, a bucket or a repo
    prefix: str = ""  # the folder inside a bucket or a repo: empty, or ending in "/"
    account: S3Account | None = None
    private: bool = True  # the visibility of a repo that has to be created
    is_seen_from_client: bool = False  # errors then name this computer's keys, not the worker's

    def __str__(self) -> str:
        if self.kind == "folder":
            return self.root
        return f"{self.kind}://{self.root}/{self.prefix}".rstrip("/")


class StoreError(Exception):
    """A failed store call. A failure with no fix is temporary.

    `cause` is a few words, and `fix` is a sentence without its full stop.
    """

    def __init__(self, cause: str, fix: str | None = None, retry_after: float = 0) -> None:
        super().__init__(cause, fix, retry_after)  # pickle rebuilds an exception from these
        self.cause = " ".join(cause.split())[:300]
        self.fix = fix
        self.retry_after = retry_after


class StoreFullError(StoreError):
    """The store has no space left."""


class Store(Protocol):
    """The files of one job. A file's key is its path below `<store>/<name>/`.

    Every call is safe to repeat. It raises StoreError, or OSError for a fault of this machine's own disk.
    """

    def prepare(self) -> list[str]:
        """Create whatever must exist before the first `put`, and return warnings."""

    def is_public(self) -> bool:
        """Tell whether someone without keys can read the job's files, as far as the store shows that."""

    def keys(self, folder: str, deep: bool = False) -> list[str]:
        """List the files directly in `folder`, or at any depth below it if `deep`. The top folder is "".

        A `folder` such as "resume/attempt-*" lists only the files whose keys start that way. A client must use that
        form wherever LoRAs or checkpoints lie: a network volume's S3 API can take minutes to list a large file.
        """

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Return the contents of small files. Files that do not exist are left out."""

    def get(self, files: Mapping[str, Path]) -> list[str]:
        """Download each file to its path, whole or not at all, and return the keys that exist."""

    def put(self, files: Files, outdated: Sequence[str]) -> None:
        """Upload the files, then delete the `outdated` keys. A reader sees each file whole or not at all."""

    def links(self, keys: Sequence[str]) -> dict[str, str]:
        """Return a download link for each key, or nothing if the store cannot make links."""

    def tidy(self) -> None:
        """Delete what unfinished uploads have left behind."""

    def inventory(self, start: str) -> dict[str, int]:
        """Return the bytes held under each key that starts that way, including old versions and unfinished uploads."""

    def erase(self, keys: Sequence[str]) -> list[str]:
        """Delete all that is held under these keys. Return warnings about what the store keeps even so."""


@contextlib.contextmanager
def store_errors(explain: Callable[[Exception], StoreError]) -> Iterator[None]:
    """Turn any failure in this block into a StoreError with `explain`. A full local disk is raised unchanged."""
    try:
        yield
    except Exception as error:
        if is_disk_full(error):
            raise
        raise explain(error) from None


def split_listing(folder: str) -> tuple[str, str]:
    """Return the folder that an argument of `Store.keys` names, and the start of every key that it lists."""
    if folder.endswith("*"):
        return folder.rpartition("/")[0], folder.removesuffix("*")
    return folder, f"{folder}/".lstrip("/")


def common_start(keys: Sequence[str]) -> str:
    """Return the longest text that all the keys start with."""
    return os.path.commonprefix(list(keys))  # noqa: RUF071 (a listing's prefix may end inside a name)


def settings_owner(on_client: bool) -> str:
    """Return the words that tell, in an error message, whose settings to check."""
    return "this computer's" if on_client else "the worker's"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then each error that a library has wrapped in it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
