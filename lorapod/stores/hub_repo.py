"""One job's files in a repo on the Hub. Failures are raised as huggingface_hub's own."""

import contextlib
from collections.abc import Iterator, Sequence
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
from huggingface_hub.hf_api import LFSFileInfo, RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from lorapod.core.files import atomic_path
from lorapod.stores.base import Files

_NOT_FOUND = (errors.RepositoryNotFoundError, errors.BucketNotFoundError)


@contextlib.contextmanager
def unless_missing() -> Iterator[None]:
    """End the block quietly if the repo, bucket or file that it asks for does not exist."""
    try:
        yield
    except errors.HfHubHTTPError as error:
        if not isinstance(error, _NOT_FOUND) and error.response.status_code != 404:
            raise


def fetch(url: str) -> bytes:
    reply = get_session().get(url, headers=build_hf_headers())
    hf_raise_for_status(reply)
    return reply.content


class RepoFiles:
    def __init__(self, api: HfApi, repo: str, prefix: str) -> None:
        self._api = api
        self.id = repo
        self._prefix = prefix

    def is_public(self) -> bool:
        with unless_missing():
            return self._api.repo_info(self.id).private is False
        return False

    def keys(self, folder: str, deep: bool = False) -> list[str]:
        path = (self._prefix + folder).rstrip("/")
        with unless_missing():
            tree = self._api.list_repo_tree(self.id, path or None, recursive=deep)
            return [entry.path.removeprefix(self._prefix) for entry in tree if isinstance(entry, RepoFile)]
        return []

    def sizes(self) -> dict[str, int]:
        """Return the size of each file that the repo has now, by its key."""
        return {file.path.removeprefix(self._prefix): file.size for file in self._files(self._prefix)}

    def large_files(self) -> list[tuple[str, LFSFileInfo]]:
        """Return the key and the content of each version of a large file, including those only in the history."""
        with unless_missing():
            files = [file for file in self._api.list_lfs_files(self.id) if file.filename.startswith(self._prefix)]
            return [(file.filename.removeprefix(self._prefix), file) for file in files]
        return []

    def delete(self, keys: Sequence[str]) -> set[str]:
        """Delete those of the files that exist, in one commit. Return the checksums of the large ones."""
        files = {file.path.removeprefix(self._prefix): file for file in self._files(self._prefix)}
        existing = [key for key in keys if key in files]
        self.commit({}, existing)
        return {lfs.sha256 for key in existing if (lfs := files[key].lfs)}

    def purge(self, keys: Sequence[str], checksums: set[str]) -> None:
        """Remove the content of deleted large files from the history, unless another file has the same content.

        No commit is rewritten, so every revision that a user has pinned stays valid.
        """
        paths = {self._prefix + key for key in keys}
        # The Hub lists each content once, under any of the names that it has had.
        listed = self._api.list_lfs_files(self.id)
        files = [file for file in listed if file.filename in paths or file.file_oid in checksums]
        if files:
            in_use = {file.lfs.sha256 for file in self._files("") if file.lfs}
            unused = [file for file in files if file.file_oid not in in_use]
            self._api.permanently_delete_lfs_files(self.id, unused, rewrite_history=False)

    def _files(self, prefix: str) -> list[RepoFile]:
        with unless_missing():
            tree = self._api.list_repo_tree(self.id, prefix.rstrip("/") or None, recursive=True)
            return [entry for entry in tree if isinstance(entry, RepoFile)]
        return []

    def url(self, key: str) -> str:
        return hf_hub_url(self.id, self._prefix + key)

    def read(self, key: str) -> bytes | None:
        with unless_missing():
            return fetch(self.url(key))
        return None

    def download(self, key: str, path: Path) -> bool:
        """Download a file, and return whether it exists."""
        with unless_missing(), atomic_path(path) as partial:
            downloaded = self._api.hf_hub_download(self.id, self._prefix + key, local_dir=partial.parent / "hub")
            Path(downloaded).rename(partial)
            return True
        return False

    def commit(self, files: Files, deleted_keys: Sequence[str] = ()) -> None:
        """Add and delete files in one commit. It fails if a file to delete does not exist."""
        operations: list[Any] = [CommitOperationAdd(self._prefix + key, content) for key, content in files.items()]
        operations += [CommitOperationDelete(self._prefix + key) for key in deleted_keys]
        if not operations:
            return
        message = f"lorapod: {operations[0].path_in_repo}"
        if len(operations) > 1:
            message += f" and {len(operations) - 1} more"
        self._api.create_commit(self.id, operations, commit_message=message)
