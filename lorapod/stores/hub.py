"""A store on the Hugging Face Hub.

Deleted files count against a user's quota until the history is rewritten, which must never happen to a repo of
theirs. So that repo is only added to, and a job's `resume/` lies in a scratch repo that is ours to squash.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    errors,
    get_session,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]

from lorapod.core.errors import is_disk_full
from lorapod.core.files import replacing
from lorapod.core.retries import may_pass, retry_after
from lorapod.formats.records import RESUME
from lorapod.hub.timeouts import limit_waits
from lorapod.stores.base import THREADS, WORKERS, Files, StoreError, causes

MARKER = "lorapod-scratch.txt"
_MARKER_TEXT = b"lorapod keeps one job's checkpoints here, and rewrites this repo's history. Store nothing in it.\n"
_MISSING = (errors.RemoteEntryNotFoundError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
_FIX = "set {whose} HF_TOKEN to a token that may create and write to that owner's repos, and check their quota"


def scratch_repo(repo: str, prefix: str) -> str:
    owner, name = repo.split("/")
    job = hashlib.sha256(f"{repo.lower()}/{prefix}".encode()).hexdigest()[:12]
    return f"{owner}/{name[:40].rstrip('.-')}-resume-{job}"


class HubStore:
    def __init__(self, repo: str, prefix: str, *, private: bool, whose: str = WORKERS) -> None:
        self._fix = _FIX.format(whose=whose)
        self._api, self._repo, self._prefix, self._private = HfApi(), repo, prefix, private
        self._scratch, self._scratch_is_ours = scratch_repo(repo, prefix), False

    def prepare(self) -> list[str]:
        with _errors(self._fix):
            self._api.create_repo(self._repo, private=self._private, exist_ok=True)
            # Needs the right to write, and unlike a commit leaves nothing in the history.
            probe = CommitOperationAdd(f"{self._prefix}probe.safetensors", b"lorapod")
            self._api.preupload_lfs_files(self._repo, [probe])
            if self._private and self._api.repo_info(self._repo).private is False:
                return [f"The repo {self._repo} is public, so anyone can read what this job puts there."]
        return []

    def keys(self, folder: str, deep: bool = False) -> list[str]:
        repo, path = self._at(f"{folder}/" if folder else "")
        with _errors(self._fix):
            return [name.removeprefix(self._prefix) for name in self._files(repo, path, recursive=deep)]

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        def content(key: str) -> bytes | None:
            with contextlib.suppress(*_MISSING):
                reply = get_session().get(hf_hub_url(*self._at(key)), headers=build_hf_headers())
                hf_raise_for_status(reply)
                return reply.content
            return None

        with _errors(self._fix), ThreadPoolExecutor(THREADS) as pool:
            return {key: data for key, data in zip(keys, pool.map(content, keys), strict=True) if data is not None}

    def get(self, files: Mapping[str, Path]) -> list[str]:
        def download(key: str) -> str | None:
            with contextlib.suppress(*_MISSING), replacing(files[key]) as partial:
                Path(self._api.hf_hub_download(*self._at(key), local_dir=partial.parent / "hub")).rename(partial)
                return key
            return None

        with _errors(self._fix), ThreadPoolExecutor(THREADS) as pool:
            return list(filter(None, pool.map(download, files)))

    def put(self, files: Files, outdated: Sequence[str]) -> None:
        """One commit for each repo that it touches."""
        with _errors(self._fix):
            added: dict[str, list[Any]] = {self._repo: [], self._scratch: []}
            for key, content in files.items():
                repo, path = self._at(key)
                added[repo].append(CommitOperationAdd(path, content))
            self._commit(self._repo, added[self._repo])
            old = [path for repo, path in map(self._at, outdated) if repo == self._scratch]
            if added[self._scratch] or old:
                self._own_scratch()
                # Deleting a file that is gone, as on a second try, would fail the whole commit.
                existing = self._files(self._scratch, f"{self._prefix}{RESUME}") if old else []
                deleted = [CommitOperationDelete(path) for path in old if path in existing]
                self._commit(self._scratch, added[self._scratch] + deleted)
                if any(path.endswith(".checkpoint") for path in old):
                    with contextlib.suppress(StoreError), _errors(self._fix):  # the next one makes up for it
                        self._api.super_squash_history(self._scratch)

    def links(self, keys: Sequence[str]) -> dict[str, str]:
        return {key: hf_hub_url(*self._at(key)) for key in keys}

    def tidy(self) -> None:
        """An upload that no commit names is the Hub's to collect."""

    def _at(self, key: str) -> tuple[str, str]:
        return self._scratch if key.startswith(f"{RESUME}/") else self._repo, self._prefix + key

    def _files(self, repo: str, folder: str, *, recursive: bool = False) -> list[str]:
        with contextlib.suppress(*_MISSING):
            tree = self._api.list_repo_tree(repo, folder.rstrip("/") or None, recursive=recursive)
            return [entry.path for entry in tree if isinstance(entry, RepoFile)]
        return []

    def _commit(self, repo: str, operations: list[Any]) -> None:
        if operations:
            what = operations[0].path_in_repo + (f" and {len(operations) - 1} more" if operations[1:] else "")
            self._api.create_commit(repo, operations, commit_message=f"lorapod: {what}")

    def _own_scratch(self) -> None:
        if not self._scratch_is_ours and MARKER not in self._files(self._scratch, ""):
            self._api.create_repo(self._scratch, private=True, exist_ok=True)
            files = set(self._files(self._scratch, "", recursive=True))
            if MARKER not in files and files - {".gitattributes"}:
                raise StoreError(f"{self._scratch} was not made by lorapod", "rename that repo, or choose another name")
            self._commit(self._scratch, [CommitOperationAdd(MARKER, _MARKER_TEXT)])
        self._scratch_is_ours = True


def _refuse_busy(reply: Any) -> None:
    """The library would sleep on some of these, for as long as the Hub says, and fail at once on others."""
    if reply.status_code == 429 or reply.status_code >= 500:
        limit = parse_ratelimit_headers(reply.headers)
        reset = limit.reset_in_seconds if limit and limit.remaining == 0 else 0
        raise StoreError(f"HTTP {reply.status_code}", None, max(reset, retry_after(reply.headers)))


@contextlib.contextmanager
def _errors(fix: str) -> Iterator[None]:
    limit_waits(_refuse_busy)
    try:
        yield
    except Exception as error:
        if is_disk_full(error):
            raise
        for cause in causes(error):
            if isinstance(cause, StoreError):
                raise cause from None
            if isinstance(cause, errors.HfHubHTTPError):
                status = cause.response.status_code
                text = f"HTTP {status} {cause.server_message or ''}"
                raise StoreError(text, None if may_pass(status) else fix) from None
            if isinstance(cause, errors.OfflineModeIsEnabled):
                raise StoreError("HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set", "unset it") from None
            if isinstance(cause, errors.HFValidationError):
                raise StoreError(str(cause), "correct the repo's name") from None
        raise StoreError(f"{type(error).__name__}: {error}") from None
