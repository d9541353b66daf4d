"""One job's `resume/` folder in a Storage Bucket on the Hub. Failures are raised as huggingface_hub's own.

A bucket has no history, so a file that is deleted or replaced there stops counting against the owner's quota.
"""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import BucketFile, HfApi, errors

from lorapod.core.errors import is_disk_full
from lorapod.core.files import atomic_path
from lorapod.formats.output_folder import checkpoints_among
from lorapod.formats.records import RESUME_FOLDER
from lorapod.stores import retention
from lorapod.stores.base import Files, StoreError
from lorapod.stores.hub_repo import fetch, unless_missing
from lorapod.stores.retention import ScratchFile


def scratch_bucket(repo: str) -> str:
    """Return the name of a repo's scratch bucket. The digest keeps it apart from the user's own buckets."""
    owner, name = repo.split("/")
    repo_digest = hashlib.sha256(repo.lower().encode()).hexdigest()[:12]
    return f"{owner}/{name[:40].rstrip('.-').lower()}-scratch-{repo_digest}"


class ScratchBucket:
    def __init__(self, api: HfApi, repo: str, prefix: str) -> None:
        self._api = api
        self._id = scratch_bucket(repo)
        self._prefix = prefix
        self._is_created = False

    def is_public(self) -> bool:
        with unless_missing():
            return self._api.bucket_info(self._id).private is False
        return False

    def keys(self) -> list[str]:
        return list(self._own_files())

    def sizes(self) -> dict[str, int]:
        return {key: file.size for key, file in self._own_files().items()}

    def read(self, key: str) -> bytes | None:
        with unless_missing():
            return fetch(f"{self._api.endpoint}/buckets/{self._id}/resolve/{quote(self._prefix + key)}")
        return None

    def download(self, key: str, path: Path) -> bool:
        """Download a file, and return whether it exists."""
        file = self._own_files().get(key)
        if file is None:
            return False
        with unless_missing(), atomic_path(path) as partial:
            self._api.download_bucket_files(self._id, [(file, partial)])
            return True
        return False

    def put(self, files: Files, outdated: Sequence[str]) -> None:
        """Upload the files within the bucket's budget, and delete the `outdated` keys."""
        stored_keys = self.keys() if outdated else []
        deletions = [key for key in outdated if key in stored_keys]  # on a second try, some are gone already
        if checkpoints_among(files):
            # The newest checkpoint stays until the upload has ended. An older one makes room for it.
            spares = list(checkpoints_among(stored_keys).values())[:-1]
            self._delete(self._prefix + key for key in deletions if key in spares)
            deletions = [key for key in deletions if key not in spares]
        new_bytes = sum(content.stat().st_size for content in files.values() if isinstance(content, Path))
        if new_bytes:
            self._make_room(new_bytes)
        self._upload({self._prefix + key: content for key, content in files.items()})
        self._delete(self._prefix + key for key in deletions)

    def _own_files(self) -> dict[str, BucketFile]:
        folder = self._prefix + RESUME_FOLDER
        files = [file for file in self._list(folder) if file.path.startswith(f"{folder}/")]
        return {file.path.removeprefix(self._prefix): file for file in files}

    def _list(self, prefix: str | None) -> list[BucketFile]:
        with unless_missing():
            tree = self._api.list_bucket_tree(self._id, prefix, recursive=True)
            return [entry for entry in tree if isinstance(entry, BucketFile)]
        return []

    def _make_room(self, new_bytes: int) -> None:
        files = [file for file in map(_as_scratch_file, self._list(None)) if file]
        for removal in retention.choose_removals(files, self._prefix, new_bytes):
            if removal.ends_resuming:
                self._upload({removal.files[0].job + retention.REMOVED_KEY: retention.REMOVED_TEXT})
            self._delete(file.job + file.key for file in removal.files)

    def _upload(self, contents: Files) -> None:
        if not contents:
            return
        if not self._is_created:
            with unless_missing():  # the Hub limits requests to create, even if they find the bucket there
                self._api.bucket_info(self._id)
                self._is_created = True
        if not self._is_created:
            self._api.create_bucket(self._id, private=True, exist_ok=True)
            self._is_created = True
        try:
            self._api.batch_bucket_files(self._id, add=[(content, path) for path, content in contents.items()])
        except Exception as error:
            self._is_created = False  # its owner may have deleted it
            if not (isinstance(error, errors.HfHubHTTPError | StoreError) or is_disk_full(error)):
                # hf_xet's errors have no status. Repeating its first request tells a refusal from an outage.
                fetch(f"{self._api.endpoint}/api/buckets/{self._id}/xet-write-token")
            raise

    def _delete(self, paths: Iterable[str]) -> None:
        self._api.batch_bucket_files(self._id, delete=list(paths))


def _as_scratch_file(file: BucketFile) -> ScratchFile | None:
    """Describe a file that is directly in a job's `resume/` folder. lorapod has written no other."""
    job, folder, name = file.path.rpartition(f"/{RESUME_FOLDER}/")
    uploaded = file.uploaded_at or file.mtime
    if not (folder and uploaded) or "/" in name:
        return None
    return ScratchFile(job=f"{job}/", key=f"{RESUME_FOLDER}/{name}", size=file.size, uploaded=uploaded.timestamp())
