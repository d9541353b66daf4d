"""The one place where boto3 is set up, for stores and for datasets."""

import os
import re
import threading
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

from lorapod.stores.base import THREADS, S3Account

BACKBLAZE_DOMAIN = ".backblazeb2.com"
_RUNPOD_HOST = re.compile(r"s3api-([a-z0-9-]+)\.runpod\.io")
_REGION_IN_HOST = re.compile(r"(?:^|\.)s3[.-](?:dualstack\.)?([a-z]{2}-[a-z0-9-]+)\.")


class S3ClientFactory:
    """A source of boto3 clients that use a job's own account, or else this machine's AWS_* settings."""

    def __init__(self, account: S3Account | None = None) -> None:
        # A RunPod worker has no instance role, and asking for one would wait on a link-local address.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        self._account = account
        self._lock = threading.Lock()  # A session may not make two clients at once.
        if account:
            self._session = boto3.Session(aws_access_key_id=account.key_id, aws_secret_access_key=account.secret)
            endpoint = account.endpoint
            configured_region = None
        else:
            self._session = boto3.Session()
            endpoint = self._session.client("s3").meta.endpoint_url
            configured_region = self._session.region_name
        host = urlsplit(endpoint or "").hostname or ""
        self.is_aws = not endpoint or host.endswith(".amazonaws.com")
        self.is_runpod = _RUNPOD_HOST.fullmatch(host) is not None or bool(account and account.is_volume)
        self.is_backblaze = host.endswith(BACKBLAZE_DOMAIN)
        self._endpoint = None if self.is_aws else endpoint  # for AWS, boto3 chooses the endpoint of the region
        self._region = _region_of(host) or configured_region or "us-east-1"

    def credentials(self) -> Any:
        """Return botocore's credentials, or None if there are none."""
        return self._session.get_credentials()

    def client(self, *, tries: int, region: str | None = None, **options: Any) -> Any:
        """Return a client that tries each request up to `tries` times. `options` go to botocore's `Config`."""
        if self._account and self._account.public_only:
            options["proxies"] = {}  # a proxy would get around the check for private addresses
        config = Config(
            retries={"mode": "standard", "total_max_attempts": tries},
            max_pool_connections=4 * THREADS,
            ignore_configured_endpoint_urls=self._account is not None,
            **options,
        )
        with self._lock:
            return self._session.client("s3", region or self._region, endpoint_url=self._endpoint, config=config)


def error_code(error: ClientError) -> str | None:
    """Return S3's name for a failure, such as "NoSuchKey"."""
    return error.response.get("Error", {}).get("Code")


def _region_of(host: str) -> str | None:
    """Return the region of an endpoint, if its host name tells it."""
    runpod = _RUNPOD_HOST.fullmatch(host)
    if runpod:
        return runpod[1].upper()
    if host.endswith(".r2.cloudflarestorage.com"):
        return "auto"
    match = _REGION_IN_HOST.search(host)
    return match[1] if match else None
