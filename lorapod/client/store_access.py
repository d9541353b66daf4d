"""Which store a remote job gets, and how this computer reaches the same files."""

import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from pydantic import BaseModel

from lorapod.client.services import Services
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.core.redact import hf_token
from lorapod.core.urls import is_link
from lorapod.hub import lookups
from lorapod.stores.base import S3Account, StoreLocation
from lorapod.stores.url import parse_store_url

VOLUME = "/runpod-volume"
OFFERED_REPO = "lorapod-loras"
_FORMS = f"s3://bucket/prefix, hf://owner/repo, or a folder under {VOLUME} with a network volume"
_HANDED_ON = re.compile(
    r"HF_ENDPOINT|HF_HUB_DISABLE_XET|WANDB_(API_KEY|ENTITY|BASE_URL)|DISCORD_WEBHOOK_URL|LORAPOD_CACHE_REPO"
)


class StoreAccess(BaseModel):
    """It holds no key: those are read from the environment each time."""

    url: str  # as the worker names it
    volume: str | None = None  # the network volume that holds it
    s3_url: str | None = None  # where that is not the one in this computer's AWS_* settings
    sends_keys: bool = False  # as the job's s3Config

    def place(self) -> StoreLocation:
        if self.volume:
            prefix = "".join(f"{part}/" for part in PurePosixPath(self.url).relative_to(VOLUME).parts)
            return StoreLocation(kind="s3", root=self.volume, prefix=prefix, account=self._account(_volume_keys()))
        place = parse_store_url(self.url, "The store")
        if self.s3_url is None:
            return place
        return StoreLocation(
            kind="s3", root=place.root, prefix=place.prefix, account=self._account(require_aws_settings())
        )

    def s3_config(self) -> dict[str, str]:
        keys = require_aws_settings()
        if "AWS_SESSION_TOKEN" in keys:
            raise JobError("store", "Temporary AWS keys cannot go with a job: give the endpoint keys of its own.")
        names = {
            "accessId": "AWS_ACCESS_KEY_ID",
            "accessSecret": "AWS_SECRET_ACCESS_KEY",
            "endpointUrl": "AWS_ENDPOINT_URL",
        }
        return {key: keys[name] for key, name in names.items() if name in keys} | {"bucketName": self.place().root}

    def _account(self, keys: Mapping[str, str]) -> S3Account:
        secret = keys["AWS_SECRET_ACCESS_KEY"]
        return S3Account(
            key_id=keys["AWS_ACCESS_KEY_ID"], secret=secret, endpoint=self.s3_url or None, public_only=False
        )


def offered_store() -> str:
    """For a job that has none."""
    if (user := lookups.account()) and user.may_write:
        return f"hf://{user.name}/{OFFERED_REPO}"
    raise JobError(
        "invalid_request",
        f"This job has no store, so its LoRA would vanish with the worker: {Advice.GIVE_A_STORE} or set "
        f"LORAPOD_STORE to {_FORMS}. Or set HF_TOKEN to a token that may write ({lookups.TOKENS_PAGE}), and a private "
        "repo is made.",
    )


def access_to(services: Services, url: str, volume: str | None) -> StoreAccess:
    if is_link(url):
        return StoreAccess(url=str(parse_store_url(url, "The store")))
    folder = PurePosixPath(os.path.normpath(url))
    if not (volume and folder.is_relative_to(VOLUME)):
        raise JobError("invalid_request", f"The store {url} would not outlive the worker: use {_FORMS}.")
    if (center := services.rest.data_center_of(volume)) is None:
        raise JobError("invalid_request", f"RunPod has no network volume {volume}: take its id from the console.")
    s3_url = os.environ.get("LORAPOD_RUNPOD_S3_URL") or f"https://s3api-{center.lower()}.runpod.io"
    return StoreAccess(url=str(folder), volume=volume, s3_url=s3_url)


def workers_settings(store: str | None, own: Mapping[str, str], *, reads_s3: bool = False) -> dict[str, str]:
    """Those of this computer's keys and settings that a worker needs beside its `own`. RunPod's key is not."""
    env = {name: value for name, value in os.environ.items() if value and _HANDED_ON.fullmatch(name)}
    env |= {"HF_TOKEN": token.strip()} if (token := hf_token()) else {}
    is_store = (store or "").lower().startswith("s3:")
    keys = aws_settings() if (reads_s3 or is_store) and "AWS_ACCESS_KEY_ID" not in own else {}
    if is_store and "AWS_SESSION_TOKEN" in keys:
        raise JobError(
            "store",
            "This computer's AWS keys are temporary, and could expire before the LoRA is stored: give the worker "
            "lasting ones, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in runpod.env or with deploy's --env.",
        )
    return env | keys


def aws_settings() -> dict[str, str]:
    """As boto3 finds them, which may be in ~/.aws."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    try:
        session = boto3.Session()
        if not (found := session.get_credentials()):
            return {}
        keys, url = found.get_frozen_credentials(), session.client("s3").meta.endpoint_url
    except (BotoCoreError, ClientError, ValueError) as error:
        raise JobError("store", f"This computer's AWS settings cannot be used ({error}): correct them.") from None
    values = {
        "AWS_ACCESS_KEY_ID": keys.access_key,
        "AWS_SECRET_ACCESS_KEY": keys.secret_key,
        "AWS_SESSION_TOKEN": keys.token,
        "AWS_DEFAULT_REGION": session.region_name,
        "AWS_ENDPOINT_URL": s3_url_in({"AWS_ENDPOINT_URL": url}),
    }
    return {name: value for name, value in values.items() if value}


def require_aws_settings() -> dict[str, str]:
    if keys := aws_settings():
        return keys
    raise JobError("store", "This computer has no keys for the store: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")


def s3_url_in(env: Mapping[str, str]) -> str:
    """Empty for AWS itself."""
    url = (env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL") or "").strip().rstrip("/")
    return "" if url.endswith(".amazonaws.com") else url


def _volume_keys() -> dict[str, str]:
    keys = {f"AWS_{name}": os.environ.get(f"RUNPOD_S3_{name}", "") for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")}
    if not all(keys.values()):
        raise JobError(
            "store",
            "This computer reads a network volume through RunPod's S3 API: make an S3 API key in RunPod's settings, "
            "and set RUNPOD_S3_ACCESS_KEY_ID and RUNPOD_S3_SECRET_ACCESS_KEY.",
        )
    return keys
