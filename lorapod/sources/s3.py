"""`s3://bucket/key`: one object, or everything under a prefix. Uses the worker's AWS_* settings."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError

from lorapod.core.errors import JobError, is_disk_full
from lorapod.sources.folder import Folder, SourceError
from lorapod.stores.s3 import region_of

_THREADS = 8


def download(source: str, folder: Folder, *, single: bool = False) -> None:
    bucket, _, key = source.strip().partition("://")[2].partition("/")
    # A RunPod worker has no instance role, and asking for one would wait on a link-local address.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    try:
        session = boto3.Session()
        anonymous = {} if session.get_credentials() else {"signature_version": UNSIGNED}
        config = Config(retries={"mode": "standard", "max_attempts": 4}, max_pool_connections=4 * _THREADS, **anonymous)
        region = region_of(urlsplit(session.client("s3").meta.endpoint_url).hostname or "")
        client = session.client("s3", region, config=config)
        places = {key: path for key, name in _objects(client, bucket, key, folder) if (path := folder.place(name))}
        if single and list(places) != [key]:
            raise SourceError("is no object: check the key")
        if not places:
            raise SourceError("has no object of that name, and none under it: check the key")
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(lambda key: client.download_file(bucket, key, str(places[key])), places))
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        raise SourceError(
            f"cannot be read ({code}): check the name, and the worker's AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
            "and AWS_ENDPOINT_URL"
        ) from None
    except Exception as error:  # boto3, botocore and s3transfer share no base class, and a bad endpoint is a ValueError
        if isinstance(error, SourceError | JobError) or is_disk_full(error):
            raise
        cause = " ".join(str(getattr(error, "last_exception", error)).split())[:200]
        raise SourceError(f"cannot be read ({cause}): check the name and the worker's AWS_* settings") from None


def _objects(client: Any, bucket: str, key: str, folder: Folder) -> list[tuple[str, str]]:
    """Each key, and its name in the folder."""
    if key and not key.endswith("/"):
        try:
            size = client.head_object(Bucket=bucket, Key=key)["ContentLength"]
        except ClientError:
            size = 0  # the listing says what is wrong, if it is not a prefix either
        if size:
            folder.budget.spend(files=1, size=size)
            return [(key, key.rpartition("/")[2])]
        key += "/"  # or "photos" would also take "photos-old/"
    found = []
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key):
        for entry in page.get("Contents", []):
            folder.budget.spend(files=1, size=entry["Size"])
            if not entry["Key"].endswith("/"):
                found.append((entry["Key"], entry["Key"].removeprefix(key)))
    return found
