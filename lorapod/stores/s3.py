"""A store in an S3 bucket: AWS, R2, RunPod's network volumes and the like.

It uses only the features that all of them have. RunPod lacks DeleteObjects and signed links, takes at most 500 MB in
one request, and answers a missing key with 400 to a GET and 403 to a HEAD.
"""

import contextlib
import copy
import mimetypes
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions

from lorapod.core.files import atomic_path
from lorapod.core.retries import is_transient, retry_after
from lorapod.formats.generated_folder import JOB_PREFIX
from lorapod.formats.records import RESUME_FOLDER
from lorapod.stores.base import (
    THREADS,
    Files,
    S3Account,
    StoreError,
    causes,
    common_start,
    settings_owner,
    split_listing,
    store_errors,
)
from lorapod.stores.s3_clients import S3ClientFactory, error_code
from lorapod.stores.s3_erasure import HiddenObjects
from lorapod.stores.s3_versions import OldVersions

LINK_SECONDS = 7 * 24 * 3600  # the most that a signature allows
PART_BYTES = 64 * 2**20
# boto3 retries each request briefly, so that a lost part does not cost the whole file. StoreClient retries beyond that.
_TRIES_PER_REQUEST = 3
_LONGEST_PAUSE = 10
_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "NoSuchUpload", "InvalidPart")
_NOT_FOUND_CODES = ("NoSuchKey", "404")
_PROBE = b"lorapod wrote this file to test whether the bucket is private."
_NO_CREDENTIALS = (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound)
_T = TypeVar("_T")


class S3Store:
    def __init__(self, bucket: str, prefix: str, account: S3Account | None, *, on_client: bool = False) -> None:
        self._bucket = bucket
        self._prefix = prefix
        self._settings_owner = settings_owner(on_client)
        self._credentials_name = _name_of_credentials(account, on_client)
        self._has_seen_bucket = False
        self._transfer = TransferConfig(
            multipart_threshold=PART_BYTES,
            multipart_chunksize=PART_BYTES,
            max_concurrency=THREADS,
            preferred_transfer_client="classic",
        )
        with store_errors(self._explain):
            self._factory = S3ClientFactory(account)
            self.client = self._new_client()
        self._old_versions = OldVersions(self.client, bucket, prefix, is_backblaze=self._factory.is_backblaze)

    def in_folder(self, prefix: str) -> "S3Store":
        """Return the store of another folder in the bucket, with this one's boto3 client, which is slow to make."""
        other = copy.copy(self)
        other._prefix = prefix
        other._old_versions = self._old_versions.in_folder(prefix)
        return other

    def prepare(self) -> list[str]:
        return []

    def is_public(self) -> bool:
        """Try to read a file without keys. Few keys may read a bucket's policy, and each provider has its own kind.

        A missing file would not tell, so a probe is written, which holds nothing of the job's.
        """
        if self._factory.is_runpod:  # it has no public access
            return False
        probe = f"{RESUME_FOLDER}/probe-{uuid.uuid4().hex}.html"
        try:
            self.put({probe: _PROBE}, [])
        except StoreError as error:
            if error.fix:  # a client's keys may be for reading only, and a worker's fail at its first real write
                return False
            raise
        try:
            return self._read_without_keys(probe) == _PROBE
        finally:
            self.put({}, [probe])

    def keys(self, folder: str, deep: bool = False) -> list[str]:
        _, start = split_listing(folder)
        query = {"Bucket": self._bucket, "Prefix": self._prefix + start}
        if not deep:
            query["Delimiter"] = "/"
        with store_errors(self._explain):
            pages = self.client.get_paginator("list_objects_v2").paginate(**query)
            keys = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
        return [key.removeprefix(self._prefix) for key in keys if not key.endswith("/")]

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        return self._map_existing(lambda key: self.client.get_object(**self._object(key))["Body"].read(), keys)

    def get(self, files: Mapping[str, Path]) -> list[str]:
        def download(key: str) -> None:
            with atomic_path(files[key]) as partial:
                try:
                    self.client.download_file(**self._object(key), Filename=str(partial), Config=self._transfer)
                except exceptions.ClientError as error:
                    if error_code(error) == "403":  # the reply to a HEAD gives no reason, but that to a GET does
                        self.client.get_object(**self._object(key))["Body"].close()
                    raise

        return list(self._map_existing(download, files))

    def put(self, files: Files, outdated: Sequence[str]) -> None:
        with store_errors(self._explain), ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(self._upload, files.keys(), files.values()))
        try:
            self._map_existing(lambda key: self.client.delete_object(**self._object(key)), outdated)
        except StoreError as error:
            if not error.fix:  # credentials that may write but not delete are good enough
                raise
        self._old_versions.delete([*files, *outdated])

    def links(self, keys: Sequence[str]) -> dict[str, str]:
        with store_errors(self._explain):
            # A link that is signed with temporary credentials would reveal their session token.
            if self._factory.is_runpod or getattr(self._factory.credentials(), "token", None):
                return {}
            signer = self._new_client(self._aws_region()) if self._factory.is_aws else self.client
            return {key: signer.generate_presigned_url("get_object", self._object(key), LINK_SECONDS) for key in keys}

    def tidy(self) -> None:
        # Not all credentials and servers allow this.
        with store_errors(self._explain), contextlib.suppress(exceptions.ClientError):
            listing = self.client.list_multipart_uploads(Bucket=self._bucket, Prefix=self._prefix)
            for upload in listing.get("Uploads", []):
                key = upload["Key"]
                is_generated = key.startswith(self._prefix + JOB_PREFIX)  # by a request that may still be running
                if key.startswith(self._prefix) and not is_generated:
                    self.client.abort_multipart_upload(Bucket=self._bucket, Key=key, UploadId=upload["UploadId"])

    def inventory(self, start: str) -> dict[str, int]:
        prefix = self._prefix + start
        hidden = HiddenObjects(self.client, self._bucket, prefix)
        with store_errors(self._explain):
            pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            entries = [entry for page in pages for entry in page.get("Contents", [])]
            if not self._factory.is_runpod:  # it has no versions, and would take the call for another listing
                entries += [entry for entry in hidden.versions() if not (entry["IsLatest"] and "Size" in entry)]
            entries += hidden.uploads()
        sizes: dict[str, int] = {}
        for entry in entries:
            if not entry["Key"].endswith("/"):
                key = entry["Key"].removeprefix(self._prefix)
                sizes[key] = sizes.get(key, 0) + entry.get("Size", 0)
        return sizes

    def erase(self, keys: Sequence[str]) -> list[str]:
        try:
            self._map_existing(lambda key: self.client.delete_object(**self._object(key)), keys)
        except StoreError as error:
            if error.fix:
                raise StoreError(error.cause, f"Check that {self._credentials_name} may delete its files") from None
            raise
        start = self._prefix + common_start(keys)
        hidden = HiddenObjects(self.client, self._bucket, start)
        with store_errors(self._explain):
            hidden.delete({self._prefix + key for key in keys}, has_versions=not self._factory.is_runpod)
        if not hidden.is_refused:
            return []
        return [
            f"Old versions or unfinished uploads may remain in s3://{self._bucket}/{self._prefix}, because "
            f"{self._credentials_name} may not list and delete them. Allow that, and delete the job again."
        ]

    def _object(self, key: str) -> dict[str, str]:
        """Return the arguments by which boto3 finds a key's object."""
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _read_without_keys(self, key: str) -> bytes | None:
        with store_errors(self._explain):
            try:
                return self._new_client(signature=UNSIGNED).get_object(**self._object(key))["Body"].read()
            except exceptions.ClientError as error:
                if is_transient(error.response["ResponseMetadata"]["HTTPStatusCode"]):
                    raise
        return None

    def _new_client(self, region: str | None = None, signature: Any = "s3v4") -> Any:
        client = self._factory.client(
            tries=_TRIES_PER_REQUEST,
            region=region,
            signature_version=signature,
            s3={"addressing_style": "virtual" if self._factory.is_aws else "path"},
            connect_timeout=10,
            read_timeout=30,
            # Several servers refuse the checksums that boto3 adds by default. lorapod's files carry their own.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        client.meta.events.register_first("needs-retry.s3", _honour_retry_after)
        return client

    def _aws_region(self) -> str | None:
        """Ask AWS for the bucket's region. boto3 follows redirects to it, but a link must be signed for it."""
        try:
            reply = self.client.head_bucket(Bucket=self._bucket)
        except exceptions.ClientError as error:
            reply = error.response
        return reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", self.client.meta.region_name)

    def _upload(self, key: str, content: Path | bytes) -> None:
        metadata = {"ContentType": mimetypes.guess_type(key)[0] or "application/octet-stream"}
        if isinstance(content, bytes):
            self.client.put_object(**self._object(key), Body=content, **metadata)
        else:
            self.client.upload_file(str(content), **self._object(key), ExtraArgs=metadata, Config=self._transfer)

    def _map_existing(self, work: Callable[[str], _T], keys: Iterable[str]) -> dict[str, _T]:
        """Run `work` on the keys in parallel, and return the results for the keys that exist."""
        results = {}
        with store_errors(self._explain), ThreadPoolExecutor(THREADS) as pool:
            futures = [(key, pool.submit(work, key)) for key in keys]
            for key, future in futures:
                try:
                    results[key] = future.result()
                except exceptions.ClientError as error:
                    if not self._means_missing(error):
                        raise
        return results

    def _means_missing(self, error: exceptions.ClientError) -> bool:
        code = error_code(error)
        if not (self._factory.is_runpod and code == "InvalidArgument"):
            return code in _NOT_FOUND_CODES
        if not self._has_seen_bucket:  # that code is vague, so rule out wrong keys and a wrong volume
            self.client.head_bucket(Bucket=self._bucket)
            self._has_seen_bucket = True
        return True

    def _explain(self, error: Exception) -> StoreError:
        for cause in causes(error):
            if isinstance(cause, StoreError):
                return cause
            if isinstance(cause, exceptions.ClientError):
                return self._explain_reply(cause)
        if isinstance(error, _NO_CREDENTIALS):
            return StoreError(str(error), f"Set {self._settings_owner} AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        if isinstance(error, exceptions.ParamValidationError | ValueError):
            return StoreError(str(error), f"Check the bucket's name and {self._credentials_name}")
        return StoreError(str(error))

    def _explain_reply(self, error: exceptions.ClientError) -> StoreError:
        code = error_code(error)
        reply = error.response["ResponseMetadata"]
        status = reply["HTTPStatusCode"]
        cause = f"HTTP {status}"
        if code and code != str(status):
            cause += f" {code}"
        pause = retry_after(reply.get("HTTPHeaders", {}))
        if is_transient(status) or code in _TRANSIENT_CODES:
            return StoreError(cause, retry_after=pause)
        fix = f"Check that the bucket exists, and that {self._credentials_name} may list, read and write it"
        return StoreError(cause, fix, pause)


def _name_of_credentials(account: S3Account | None, on_client: bool) -> str:
    """Return what error messages call the credentials in use."""
    if not account:
        return f"{settings_owner(on_client)} AWS_* settings"
    if account.is_volume:
        return "this computer's RUNPOD_S3_ACCESS_KEY_ID and RUNPOD_S3_SECRET_ACCESS_KEY"
    return "this computer's S3 keys" if on_client else "the job's s3Config"


def _honour_retry_after(response: Any, attempts: int, **_: Any) -> float | bool | None:
    """Tell botocore, whose own rules ignore Retry-After, how to retry a request.

    Return the seconds to wait, False to give up, or None to leave it to those rules.
    """
    if response is None:
        return None
    reply, _parsed = response
    pause = retry_after(reply.headers)
    if not pause or not is_transient(reply.status_code):
        return None
    if attempts >= _TRIES_PER_REQUEST or pause > _LONGEST_PAUSE:
        return False
    return pause
