"""This computer's keys, and which of them a worker is given."""

import collections
import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lorapod.core import consent
from lorapod.core.clock import Clock
from lorapod.core.errors import JobError
from lorapod.core.redact import hf_token
from lorapod.core.short_cache import ShortCache
from lorapod.core.urls import scheme_of

HUB_KEY = "HF_TOKEN"
S3_KEY = "AWS_ACCESS_KEY_ID"  # It stands for its secret too.
S3_SECRETS = (S3_KEY, "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
KEY_NAMES = (HUB_KEY, S3_KEY, *(service.key_variable for service in consent.SERVICES))
_FORWARDED_SETTINGS = ("HF_ENDPOINT", "HF_HUB_DISABLE_XET", "LORAPOD_CACHE_REPO")  # None of them is a secret.
_RECENT_AWS_SETTINGS = ShortCache(Clock())  # boto3 takes a fifth of a second to read them.
_AWS_SETTINGS_SECONDS = 300  # boto3 renews temporary keys at least ten minutes before they expire.

Needs = collections.defaultdict[str, list[str]]  # the reasons for each key, such as "to download owner/repo"


@dataclass(frozen=True)
class WorkerKeys:
    env: dict[str, str] = field(repr=False)  # the variables to set on the worker, secrets included
    reasons: dict[str, str]  # why the worker has each key, by the key's name; it holds no secret


def store_needs(store_url: str) -> Needs:
    """Return the key that a worker needs for its store. A folder needs none."""
    needs: Needs = collections.defaultdict(list)
    key_name = {"hf": HUB_KEY, "s3": S3_KEY}.get(scheme_of(store_url) or "")
    if key_name:
        needs[key_name].append("to write to the store")
    return needs


def keys_for_worker(needs: Needs, worker_env: Mapping[str, str], *, must_last: bool) -> WorkerKeys:
    """Return the keys of this computer that a worker needs and does not have. RunPod's key is never among them.

    With `must_last`, temporary AWS keys are refused.
    """
    env = {name: os.environ[name] for name in _FORWARDED_SETTINGS if os.environ.get(name)}
    reasons = {}
    for name, purposes in needs.items():
        variables = {} if name in worker_env else _read_key(name)
        if must_last and "AWS_SESSION_TOKEN" in variables:
            raise JobError(
                "store",
                "This computer's AWS keys are temporary, and could expire before the LoRA is stored. Give the "
                "worker permanent keys. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in runpod.env for a pod, or "
                "with `lorapod deploy --env` for an endpoint.",
            )
        if variables:
            env |= variables
            reasons[name] = " and ".join(purposes)
    return WorkerKeys(env, reasons)


def describe_keys(reasons: Mapping[str, str]) -> str:
    """Describe keys by their names, as in "HF_TOKEN (to write to the store)"."""
    labels = {S3_KEY: f"{S3_KEY} with its secret"}
    return ", ".join(f"{labels.get(name, name)} ({reason})" for name, reason in reasons.items()) or "none"


def is_secret_reference(value: str) -> bool:
    """Tell whether a value names a RunPod secret, as "{{ RUNPOD_SECRET_name }}" does. Only a worker sees its value."""
    return "{{" in value


def require_aws_settings() -> dict[str, str]:
    """Return this computer's AWS keys and settings as AWS_* variables. Raise if it has no keys."""
    aws = _read_aws_settings()
    if not aws:
        raise JobError(
            "store", "This computer has no keys for the S3 store. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return aws


def require_volume_keys() -> dict[str, str]:
    """Return the keys for RunPod's S3 API, under the names of the AWS_* variables. Raise if either is missing."""
    keys = {
        "AWS_ACCESS_KEY_ID": os.environ.get("RUNPOD_S3_ACCESS_KEY_ID", ""),
        "AWS_SECRET_ACCESS_KEY": os.environ.get("RUNPOD_S3_SECRET_ACCESS_KEY", ""),
    }
    if not all(keys.values()):
        raise JobError(
            "store",
            "This computer needs an S3 API key to read a network volume. Create one in RunPod's settings, and set "
            "RUNPOD_S3_ACCESS_KEY_ID and RUNPOD_S3_SECRET_ACCESS_KEY.",
        )
    return keys


def s3_server_url(env: Mapping[str, str]) -> str:
    """Return the address of the S3 server that the variables name, or "" for AWS itself."""
    url = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL") or ""
    url = url.strip().rstrip("/")
    if url.endswith(".amazonaws.com"):
        return ""
    return url


def _read_key(name: str) -> dict[str, str]:
    """Return this computer's key of that name, with the variables that belong to it. It is empty if there is none."""
    if name == S3_KEY:
        return _read_aws_settings()
    if name == HUB_KEY:
        token = (hf_token() or "").strip()
        return {HUB_KEY: token} if token else {}
    service = next(service for service in consent.SERVICES if service.key_variable == name)
    if not service.key():
        return {}
    return {variable: os.environ[variable].strip() for variable in service.variables if os.environ.get(variable)}


def _read_aws_settings() -> dict[str, str]:
    """Return the keys, region and server that this computer uses for S3. It is empty if there are no keys."""
    names = {name for name in os.environ if name.startswith("AWS_")} - {"AWS_EC2_METADATA_DISABLED"}  # lorapod sets it
    files = (
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    )
    sources = (frozenset((name, os.environ[name]) for name in names), *map(_content_of, files))
    return dict(_RECENT_AWS_SETTINGS.get(sources, _ask_boto3, _AWS_SETTINGS_SECONDS))


def _content_of(file: str) -> bytes | None:
    with contextlib.suppress(OSError, RuntimeError):  # There may be no such file, or no home.
        return Path(file).expanduser().read_bytes()
    return None


def _ask_boto3() -> dict[str, str]:
    from botocore.exceptions import BotoCoreError, ClientError

    from lorapod.stores.s3_clients import S3ClientFactory

    try:
        clients = S3ClientFactory()
        credentials = clients.credentials()
        if not credentials:
            return {}
        keys = credentials.get_frozen_credentials()
        connection = clients.client(tries=1).meta
    except (BotoCoreError, ClientError, ValueError) as error:
        raise JobError(
            "store", f"This computer's AWS settings cannot be used ({error}). Check the AWS_* variables and ~/.aws."
        ) from None
    values = {
        "AWS_ACCESS_KEY_ID": keys.access_key,
        "AWS_SECRET_ACCESS_KEY": keys.secret_key,
        "AWS_SESSION_TOKEN": keys.token,
        "AWS_DEFAULT_REGION": connection.region_name,
        "AWS_ENDPOINT_URL": s3_server_url({"AWS_ENDPOINT_URL": connection.endpoint_url}),
    }
    return {name: value for name, value in values.items() if value}
