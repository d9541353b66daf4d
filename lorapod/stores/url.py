"""Which store a job uses."""

import re
from typing import Any
from urllib.parse import urlsplit

from lorapod.core import allowed_paths
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings, absolute
from lorapod.core.urls import label, scheme_of
from lorapod.core.validation import shown
from lorapod.stores.base import S3Account, StoreLocation

_WORD = r"[A-Za-z0-9_][\w.-]*"
_LINKS = {
    "s3": re.compile(rf"({_WORD})((?:/[^?#\\]*)?)", re.ASCII),
    "hf": re.compile(rf"(?:models/)?(?!(?:datasets|spaces)/)({_WORD}/{_WORD})((?:/[^?#\\]*)?)", re.ASCII),
}
_FORMS = "s3://bucket/prefix, hf://owner/repo (a model repo) or the path of a folder"


def choose_store(settings: Settings, name: str, asked: str | None, s3_config: Any) -> StoreLocation | None:
    """`params.store`, else the job's `s3Config`, else the worker's. An s3:// store of the job's uses its keys."""
    forced = "store" in settings.forced_params
    if s3_config and not forced and (asked is None or scheme_of(asked) == "s3"):
        bucket, account = _s3_config(settings, s3_config)
        place = parse_store_url(asked or f"s3://{bucket}", "params.store" if asked else "s3Config.bucketName")
        return StoreLocation(kind="s3", root=place.root, prefix=place.prefix, account=account)
    if asked is not None:
        place = parse_store_url(asked, "params.store")
        if place.kind == "folder" and not forced:
            allowed_paths.require_allowed(settings, {"store": f"{place.root}/{name}"})
        return place
    return parse_store_url(settings.store, "The worker's LORAPOD_STORE") if settings.store else None


def parse_store_url(text: str, field: str) -> StoreLocation:
    text = text.strip()
    scheme, rest = scheme_of(text), text.partition("://")[2]
    if text and not scheme and not re.match(r"(s3|hf|https?):", text, re.IGNORECASE):
        return StoreLocation(kind="folder", root=str(absolute(text)))
    match = _LINKS[scheme].fullmatch(rest) if scheme in _LINKS else None
    parts = [part for part in match[2].split("/") if part] if match else []
    if not match or {".", ".."} & set(parts):
        raise JobError("invalid_request", f"{field} must be {_FORMS}, not {shown(label(text))}.")
    return StoreLocation(
        kind="s3" if scheme == "s3" else "hf", root=match[1], prefix="".join(f"{part}/" for part in parts)
    )


def _s3_config(settings: Settings, config: Any) -> tuple[str, S3Account]:
    values = config if isinstance(config, dict) else {}
    texts = {key: value.strip() for key, value in values.items() if isinstance(value, str)}
    if missing := [key for key in ("accessId", "accessSecret", "bucketName") if not texts.get(key)]:
        raise JobError("invalid_request", f"s3Config lacks {' and '.join(missing)}: give each as text.")
    bucket, endpoint = texts["bucketName"], texts.get("endpointUrl")
    if endpoint:
        try:
            parts = urlsplit(endpoint if "://" in endpoint else f"https://{endpoint}")
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise JobError("invalid_request", "s3Config.endpointUrl must be a link such as https://s3.example.com.")
        # Consoles show the endpoint with the bucket before or after it.
        host = parts.netloc.removeprefix(f"{bucket}.") if parts.netloc.count(".") > 2 else parts.netloc
        endpoint = f"{parts.scheme}://{host}{parts.path.rstrip('/').removesuffix(f'/{bucket}')}"
        endpoint = None if parts.hostname.endswith(".amazonaws.com") else endpoint
    account = S3Account(
        key_id=texts["accessId"],
        secret=texts["accessSecret"],
        endpoint=endpoint or None,
        public_only=bool(endpoint) and not settings.allow_private_urls,
    )
    return bucket, account
