"""A store on the Hugging Face Hub.

Deleted files count against a user's quota until the repo's history is rewritten, which must never happen to a repo
that the user owns. So files are only added to the user's repo, until their job is deleted. A job's `resume/` folder,
whose files are replaced, is kept in a Storage Bucket that lorapod creates.

The first release kept that folder in a scratch repo for each job. Such a repo is read until the job has stored a newer
checkpoint, and is then deleted.
"""

import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperationAdd, HfApi, errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from lorapod.core.retries import is_transient, retry_after
from lorapod.formats.output_folder import checkpoints_among
from lorapod.formats.records import RESUME_FOLDER
from lorapod.hub.timeouts import limit_waits
from lorapod.stores.base import THREADS, Files, StoreError, causes, settings_owner, split_listing, store_errors
from lorapod.stores.hub_bucket import ScratchBucket
from lorapod.stores.hub_repo import RepoFiles
from lorapod.stores.retention import DONE_KEY

MARKER = "lorapod-scratch.txt"  # the file that shows a scratch repo to be lorapod's


def scratch_repo(repo: str, prefix: str) -> str:
    """Return the name of the first release's scratch repo for the job whose files are under `prefix` in `repo`."""
    owner, name = repo.split("/")
    job_digest = hashlib.sha256(f"{repo.lower()}/{prefix}".encode()).hexdigest()[:12]
    return f"{owner}/{name[:40].rstrip('.-')}-resume-{job_digest}"


class HubStore:
    def __init__(self, repo: str, prefix: str, *, private: bool, on_client: bool = False) -> None:
        self._api = HfApi()
        self._prefix = prefix
        self._private = private
        self._repo = RepoFiles(self._api, repo, prefix)
        self._bucket = ScratchBucket(self._api, repo, prefix)
        self._access_fix = (
            f"Set {settings_owner(on_client)} HF_TOKEN to a token that may create and write to that owner's repos and "
            "buckets, and check the owner's storage quota"
        )
        with store_errors(self._explain):
            limit_waits(_raise_if_busy)

    def prepare(self) -> list[str]:
        with store_errors(self._explain):
            self._api.create_repo(self._repo.id, private=self._private, exist_ok=True)
            # This tests the right to write. Unlike a commit, it leaves nothing in the history.
            probe = CommitOperationAdd(f"{self._prefix}probe.safetensors", b"lorapod")
            self._api.preupload_lfs_files(self._repo.id, [probe])
        return []

    def is_public(self) -> bool:
        with store_errors(self._explain):
            return self._repo.is_public() or self._bucket.is_public()

    def keys(self, folder: str, deep: bool = False) -> list[str]:
        folder, start = split_listing(folder)
        keys = []
        with store_errors(self._explain):
            is_in_bucket = _is_scratch(start)
            if not is_in_bucket:
                keys += self._repo.keys(folder, deep)
            if is_in_bucket or (deep and not folder):
                keys += sorted({*self._old_keys(), *self._bucket.keys()})
        return [key for key in keys if key.startswith(start) and (deep or "/" not in key.removeprefix(start))]

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        def read_one(key: str) -> bytes | None:
            if not _is_scratch(key):
                return self._repo.read(key)
            content = self._bucket.read(key)
            if content is None and self._old_repo:
                return self._old_repo.read(key)
            return content

        with store_errors(self._explain), ThreadPoolExecutor(THREADS) as pool:
            contents = pool.map(read_one, keys)
            return {key: content for key, content in zip(keys, contents, strict=True) if content is not None}

    def get(self, files: Mapping[str, Path]) -> list[str]:
        def download(key: str, path: Path) -> bool:
            if not _is_scratch(key):
                return self._repo.download(key, path)
            if self._bucket.download(key, path):
                return True
            return self._old_repo is not None and self._old_repo.download(key, path)

        with store_errors(self._explain), ThreadPoolExecutor(THREADS) as pool:
            found = pool.map(download, files.keys(), files.values())
            return [key for key, exists in zip(files, found, strict=True) if exists]

    def put(self, files: Files, outdated: Sequence[str]) -> None:
        """Make at most one commit in the user's repo. Outdated files are deleted from `resume/` only."""
        scratch_files = {key: content for key, content in files.items() if _is_scratch(key)}
        outdated = [key for key in outdated if _is_scratch(key)]
        with store_errors(self._explain):
            self._repo.commit({key: content for key, content in files.items() if key not in scratch_files})
            self._bucket.put(scratch_files, outdated)
            if outdated and self._old_repo:
                self._old_repo.commit({}, [key for key in self._old_keys() if key in outdated])
        if checkpoints_among(files) or DONE_KEY in files:
            # The files are stored, and the next checkpoint makes up for a failure here.
            with contextlib.suppress(StoreError, OSError), store_errors(self._explain):
                self._retire_old_repo()

    def links(self, keys: Sequence[str]) -> dict[str, str]:
        return {key: self._repo.url(key) for key in keys if not _is_scratch(key)}

    def tidy(self) -> None:
        """Do nothing, as it is up to the Hub to remove uploads that no file refers to."""

    def inventory(self, start: str) -> dict[str, int]:
        with store_errors(self._explain):
            sizes = self._old_repo.sizes() if self._old_repo else {}
            with _unless_forbidden():
                sizes |= {key: file.size for key, file in self._repo.large_files()}
            sizes |= self._repo.sizes() | self._bucket.sizes()
        return {key: size for key, size in sizes.items() if key.startswith(start)}

    def erase(self, keys: Sequence[str]) -> list[str]:
        repo_keys = [key for key in keys if not _is_scratch(key)]
        self.put({}, keys)
        with store_errors(self._explain):
            if self._old_repo and not self._old_keys():
                self._retire_old_repo()
            if not repo_keys:
                return []
            checksums = self._repo.delete(repo_keys)
            kept = "all of the deleted files, because the token may not remove them from it"
            with _unless_forbidden():
                self._repo.purge(repo_keys, checksums)
                kept = "the deleted files that are not large, such as the report with its training images"
        return [
            f"The history of {self._repo.id} keeps {kept}. To erase them, squash the repo's history with "
            "huggingface_hub's super_squash_history, which drops the old versions of all its files."
        ]

    @functools.cached_property
    def _old_repo(self) -> RepoFiles | None:
        """The job's scratch repo from the first release, if it has one."""
        name = scratch_repo(self._repo.id, self._prefix)
        if MARKER not in RepoFiles(self._api, name, "").keys(""):
            return None
        return RepoFiles(self._api, name, self._prefix)

    def _old_keys(self) -> list[str]:
        return self._old_repo.keys(RESUME_FOLDER) if self._old_repo else []

    def _retire_old_repo(self) -> None:
        """Move the records and inputs of the job's scratch repo to the bucket, and delete that repo.

        It stays if it holds the newest checkpoint, or a file that lorapod did not put there.
        """
        old_repo = self._old_repo
        if old_repo is None:
            return
        old_keys = self._old_keys()
        new_keys = self._bucket.keys()
        old_checkpoints = checkpoints_among(old_keys)
        if max(old_checkpoints, default=0) > max(checkpoints_among(new_keys), default=0):
            return
        own_paths = {MARKER, ".gitattributes", *(self._prefix + key for key in old_keys)}
        if not own_paths.issuperset(RepoFiles(self._api, old_repo.id, "").keys("", deep=True)):
            return
        with tempfile.TemporaryDirectory() as folder:
            keys_to_move = set(old_keys) - set(new_keys) - set(old_checkpoints.values())
            files = {key: Path(folder, key) for key in keys_to_move}
            self._bucket.put({key: path for key, path in files.items() if old_repo.download(key, path)}, [])
        self._api.delete_repo(old_repo.id, missing_ok=True)
        self._old_repo = None

    def _explain(self, error: Exception) -> StoreError:
        for cause in causes(error):
            if isinstance(cause, StoreError):
                return cause
            if isinstance(cause, errors.BucketBatchError):  # such as for a file that another job has just deleted
                return StoreError(str(cause))
            if isinstance(cause, errors.HfHubHTTPError):
                status = cause.response.status_code
                fix = None if is_transient(status) else self._access_fix
                return StoreError(f"HTTP {status} {cause.server_message or ''}", fix)
            if isinstance(cause, errors.OfflineModeIsEnabled):
                return StoreError("HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set", "Unset that environment variable")
            if isinstance(cause, errors.HFValidationError):
                return StoreError(str(cause), "Correct the repo's name")
        return StoreError(f"{type(error).__name__}: {error}")


@contextlib.contextmanager
def _unless_forbidden() -> Iterator[None]:
    try:
        yield
    except errors.HfHubHTTPError as error:
        if error.response.status_code != 403:
            raise


def _is_scratch(key: str) -> bool:
    return key.startswith(f"{RESUME_FOLDER}/")


def _raise_if_busy(reply: httpx2.Response) -> None:
    """Raise at a 429 or 5xx, so that lorapod's retry policy handles it.

    huggingface_hub would fail at once in some calls, and in others sleep for as long as the Hub says.
    """
    if reply.status_code != 429 and reply.status_code < 500:
        return
    pause = retry_after(reply.headers)
    rate_limit = parse_ratelimit_headers(reply.headers)
    if rate_limit and rate_limit.remaining == 0:
        pause = max(pause, rate_limit.reset_in_seconds)
    raise StoreError(f"HTTP {reply.status_code}", retry_after=pause)
