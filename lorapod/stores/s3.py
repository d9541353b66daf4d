"""A store in an S3 bucket: AWS, R2, RunPod's volumes and the like.

It uses only what all of them have. RunPod's lacks DeleteObjects and signed links, and takes 500 MB a request.
"""

import contextlib
import mimetypes
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from lorapod.core.errors import is_disk_full
from lorapod.core.files import replacing
from lorapod.core.retries import may_pass, retry_after
from lorapod.stores.base import THREADS, WORKERS, Files, S3Account, StoreError, causes

LINK_SECONDS = 7 * 24 * 3600  # the most that a signature allows
PART_BYTES = 64 * 2**20
_TRIES = 3  # of one request, so that a lost part does not cost the whole file; the caller retries beyond that
_LONGEST_PAUSE = 10
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "NoSuchUpload", "InvalidPart")
_MISSING_CODES = ("NoSuchKey", "404")
_RUNPOD = re.compile(r"s3api-([a-z0-9-]+)\.runpod\.io")
_REGION = re.compile(r"(?:^|\.)s3[.-](?:dualstack\.)?([a-z]{2}-[a-z0-9-]+)\.")
_T = TypeVar("_T")


class S3Store:
    def __init__(self, bucket: str, prefix: str, account: S3Account | None, whose: str = WORKERS) -> None:
        self._bucket, self._prefix, self._account = bucket, prefix, account
        self._whose = whose
        self._keys_are = f"{whose} AWS_* settings"
        if account:
            self._keys_are = "the job's s3Config" if whose == WORKERS else f"{whose} S3 keys"
        self._transfer = TransferConfig(
            multipart_threshold=PART_BYTES,
            multipart_chunksize=PART_BYTES,
            max_concurrency=THREADS,
            preferred_transfer_client="classic",
        )
        # A RunPod worker has no instance role, and asking for one would wait on a link-local address.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        with self._errors():
            keys = account and {"aws_access_key_id": account.key_id, "aws_secret_access_key": account.secret}
            self._session = boto3.Session(**(keys or {}))
            self._endpoint = account.endpoint if account else self._configured_endpoint()
            self._host = urlsplit(self._endpoint or "").hostname or ""
            self._client = self._connect(region_of(self._host) or (None if account else self._session.region_name))

    def prepare(self) -> list[str]:
        return []

    def keys(self, folder: str, deep: bool = False) -> list[str]:
        prefix = self._prefix + (f"{folder}/" if folder else "")
        with self._errors():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=prefix, **({} if deep else {"Delimiter": "/"})
            )
            keys = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
        return [key.removeprefix(self._prefix) for key in keys if not key.endswith("/")]

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        return self._existing(lambda key: self._client.get_object(**self._at(key))["Body"].read(), keys)

    def get(self, files: Mapping[str, Path]) -> list[str]:
        def download(key: str) -> None:
            with replacing(files[key]) as partial:
                self._client.download_file(**self._at(key), Filename=str(partial), Config=self._transfer)

        return list(self._existing(download, files))

    def put(self, files: Files, outdated: Sequence[str]) -> None:
        def upload(key: str) -> None:
            kind = {"ContentType": mimetypes.guess_type(key)[0] or "application/octet-stream"}
            if isinstance(content := files[key], bytes):
                self._client.put_object(**self._at(key), Body=content, **kind)
            else:
                self._client.upload_file(str(content), **self._at(key), ExtraArgs=kind, Config=self._transfer)

        with self._errors(), ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(upload, files))
        try:
            self._existing(lambda key: self._client.delete_object(**self._at(key)), outdated)
        except StoreError as error:
            if not error.fix:  # keys that may not delete still get their files
                raise

    def links(self, keys: Sequence[str]) -> dict[str, str]:
        with self._errors():
            # A link would hold the session's token.
            if _RUNPOD.fullmatch(self._host) or getattr(self._session.get_credentials(), "token", None):
                return {}
            signer = self._client if self._endpoint else self._connect(self._aws_region())
            return {key: signer.generate_presigned_url("get_object", self._at(key), LINK_SECONDS) for key in keys}

    def tidy(self) -> None:
        with self._errors(), contextlib.suppress(exceptions.ClientError):  # not every key or server may
            found = self._client.list_multipart_uploads(Bucket=self._bucket, Prefix=self._prefix)
            for upload in found.get("Uploads", []):
                if upload["Key"].startswith(self._prefix):
                    self._client.abort_multipart_upload(
                        Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _configured_endpoint(self) -> str | None:
        endpoint = self._session.client("s3").meta.endpoint_url
        return None if (urlsplit(endpoint).hostname or "").endswith(".amazonaws.com") else endpoint

    def _connect(self, region: str | None) -> Any:
        config = Config(
            signature_version="s3v4",
            s3={"addressing_style": "path" if self._endpoint else "virtual"},
            retries={"mode": "standard", "total_max_attempts": _TRIES},
            connect_timeout=10,
            read_timeout=30,
            max_pool_connections=4 * THREADS,
            # Several servers refuse the checksums that boto3 adds by default. Our files carry their own.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            ignore_configured_endpoint_urls=bool(self._account),
            proxies={} if self._account and self._account.public_only else None,
        )
        client = self._session.client("s3", region or "us-east-1", endpoint_url=self._endpoint, config=config)
        client.meta.events.register_first("needs-retry.s3", _honour_retry_after)
        return client

    def _aws_region(self) -> str | None:
        """boto3 follows a bucket to its region, but a link must be signed for the right one."""
        try:
            reply = self._client.head_bucket(Bucket=self._bucket)
        except exceptions.ClientError as error:
            reply = error.response
        return reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", self._client.meta.region_name)

    def _existing(self, work: Callable[[str], _T], keys: Iterable[str]) -> dict[str, _T]:
        found = {}
        with self._errors(), ThreadPoolExecutor(THREADS) as pool:
            for key, future in [(key, pool.submit(work, key)) for key in keys]:
                try:
                    found[key] = future.result()
                except exceptions.ClientError as error:
                    if error.response.get("Error", {}).get("Code") not in _MISSING_CODES:
                        raise
        return found

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_disk_full(error):
                raise
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> StoreError:
        for cause in causes(error):
            if isinstance(cause, StoreError):
                return cause
            if isinstance(cause, exceptions.ClientError):
                code, reply = cause.response.get("Error", {}).get("Code"), cause.response["ResponseMetadata"]
                status = reply["HTTPStatusCode"]
                passing = may_pass(status) or code in _PASSING_CODES
                fix = f"check that the bucket exists, and that {self._keys_are} may list, read and write it"
                text = f"HTTP {status}" if code in (None, "", str(status)) else f"HTTP {status} {code}"
                return StoreError(text, None if passing else fix, retry_after(reply.get("HTTPHeaders", {})))
        wrong = (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound)
        if isinstance(error, wrong):
            return StoreError(str(error), f"set {self._whose} AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        invalid = isinstance(error, exceptions.ParamValidationError | ValueError)
        return StoreError(str(error), f"check the bucket's name and {self._keys_are}" if invalid else None)


def region_of(host: str) -> str | None:
    """Where an endpoint's name tells it."""
    if runpod := _RUNPOD.fullmatch(host):
        return runpod[1].upper()
    if host.endswith(".r2.cloudflarestorage.com"):
        return "auto"
    return match[1] if (match := _REGION.search(host)) else None


def _honour_retry_after(response: Any, attempts: int, **_: Any) -> float | bool | None:
    """botocore's hook: the seconds to wait, False to give up, or None for its own rules, which ignore the header."""
    if response is None or not may_pass(response[0].status_code) or not (pause := retry_after(response[0].headers)):
        return None
    return pause if attempts < _TRIES and pause <= _LONGEST_PAUSE else False
