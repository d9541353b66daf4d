"""Freeing the space of deleted and replaced files in a versioned bucket, where a plain delete only hides them.

On Backblaze every bucket is versioned, so all old versions of the files that lorapod replaces or prunes are deleted.
Elsewhere the owner chose versioning, so only those in `resume/` are. They are gigabytes that nothing can use again.
"""

import contextlib
import copy
from collections.abc import Collection
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from lorapod.formats.records import RESUME_FOLDER

_REFUSALS = (401, 403, 405, 501)  # the keys or the server do not allow it


class OldVersions:
    def __init__(self, client: Any, bucket: str, prefix: str, *, is_backblaze: bool) -> None:
        self._client = client
        self._bucket = bucket
        self._prefix = prefix
        self._is_backblaze = is_backblaze
        self._seen_versions: set[bool] = set()  # It is shared with the copies that `in_folder` makes.
        self._is_refused = False
        client.meta.events.register("after-call.s3", self._note_versioning)

    def in_folder(self, prefix: str) -> "OldVersions":
        other = copy.copy(self)
        other._prefix = prefix
        return other

    @property
    def _is_versioned(self) -> bool:
        return self._is_backblaze or True in self._seen_versions

    def delete(self, changed_keys: Collection[str]) -> None:
        """Delete what a `put` of these keys has hidden. The files are stored by then, so a failure is not raised."""
        if self._is_refused or not self._is_versioned:
            return
        folders = {key.rpartition("/")[0] for key in changed_keys}
        if not self._is_backblaze:
            folders &= {RESUME_FOLDER}
        with contextlib.suppress(BotoCoreError):
            try:
                for folder in sorted(folders):
                    self._delete_in(folder, changed_keys)
            except ClientError as error:
                self._is_refused = error.response["ResponseMetadata"]["HTTPStatusCode"] in _REFUSALS

    def _delete_in(self, folder: str, changed_keys: Collection[str]) -> None:
        query = {"Bucket": self._bucket, "Prefix": self._prefix + f"{folder}/".lstrip("/"), "Delimiter": "/"}
        pages = list(self._client.get_paginator("list_object_versions").paginate(**query))
        versions = [entry for page in pages for entry in page.get("Versions", []) if not entry["IsLatest"]]
        markers = [entry for page in pages for entry in page.get("DeleteMarkers", [])]
        # The markers go last, since deleting one brings back the version that it hides.
        for entry in versions + markers:
            # All of resume/ is lorapod's, so there a later call makes up for one that failed.
            if folder == RESUME_FOLDER or entry["Key"].removeprefix(self._prefix) in changed_keys:
                self._client.delete_object(Bucket=self._bucket, Key=entry["Key"], VersionId=entry["VersionId"])

    def _note_versioning(self, parsed: dict[str, Any], **_: Any) -> None:
        """Learn from any reply that the bucket is versioned. Asking would take a permission that few keys have."""
        self._seen_versions.add(parsed.get("VersionId", "null") != "null")
