"""Finding and deleting what a bucket holds beyond its listing: old versions, delete markers and unfinished uploads."""

import contextlib
from collections.abc import Iterator
from typing import Any

from botocore.exceptions import ClientError

_REFUSALS = (401, 403)
_NO_SUCH_CALL = (400, 404, 405, 501)  # the server lacks the feature, and so holds nothing of that kind


class HiddenObjects:
    """The hidden objects whose keys start with a prefix. `is_refused` tells that the keys may not reach them all."""

    def __init__(self, client: Any, bucket: str, prefix: str) -> None:
        self._client = client
        self._bucket = bucket
        self._prefix = prefix
        self.is_refused = False

    def versions(self) -> list[dict[str, Any]]:
        """List the versions, and after them the markers, since deleting one brings back the version that it hides."""
        pages = self._pages("list_object_versions")
        return [entry for kind in ("Versions", "DeleteMarkers") for page in pages for entry in page.get(kind, [])]

    def uploads(self) -> list[dict[str, Any]]:
        uploads = [entry for page in self._pages("list_multipart_uploads") for entry in page.get("Uploads", [])]
        return [entry for entry in uploads if entry["Key"].startswith(self._prefix)]  # some servers ignore the prefix

    def delete(self, keys: set[str], *, has_versions: bool) -> None:
        with self._unless_refused():
            for entry in self.versions() if has_versions else []:
                if entry["Key"] in keys:
                    self._client.delete_object(Bucket=self._bucket, Key=entry["Key"], VersionId=entry["VersionId"])
        for entry in self.uploads():
            if entry["Key"] in keys:
                with self._unless_refused():
                    self._client.abort_multipart_upload(
                        Bucket=self._bucket, Key=entry["Key"], UploadId=entry["UploadId"]
                    )

    def _pages(self, listing: str) -> list[dict[str, Any]]:
        with self._unless_refused():
            return list(self._client.get_paginator(listing).paginate(Bucket=self._bucket, Prefix=self._prefix))
        return []

    @contextlib.contextmanager
    def _unless_refused(self) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status not in (*_REFUSALS, *_NO_SUCH_CALL):
                raise
            self.is_refused |= status in _REFUSALS
