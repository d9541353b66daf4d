"""The choice of a store for a remote job. It must outlive the worker, and this computer must be able to reach it."""

import posixpath
from pathlib import PurePosixPath

import httpx2

from lorapod.client.services import Services
from lorapod.client.store_access import VOLUME_MOUNT, StoreAccess
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.core.urls import is_link
from lorapod.hub import lookups
from lorapod.stores.url import parse_store_url

_DEFAULT_REPO = "lorapod-loras"
_ACCEPTED_FORMS = f"s3://bucket/prefix, hf://owner/repo, or a folder under {VOLUME_MOUNT} with a network volume"
# Those that RunPod's documentation listed in August 2026. Any other is asked, as RunPod adds more.
_DATA_CENTERS_WITH_S3 = (
    *("EU-CZ-1", "EU-RO-1", "EUR-IS-1", "EUR-NO-1", "US-CA-2", "US-GA-2", "US-IL-1", "US-KS-2"),
    *("US-MD-1", "US-MO-1", "US-MO-2", "US-NC-1", "US-NC-2", "US-NE-1", "US-WA-1"),
)


def store_url_for(account_name: str) -> str:
    """Return the Hub repo that is the store of an account which has chosen no other."""
    return f"hf://{account_name}/{_DEFAULT_REPO}"


def default_store_url() -> str:
    """Return the private Hub repo for a job that has no store. Raise if HF_TOKEN may not create it."""
    account = lookups.account()
    if account and account.may_write:
        return store_url_for(account.name)
    raise JobError(
        "invalid_request",
        "This job has no store, so its LoRA would be lost when the worker shuts down. To keep the LoRA, "
        f"{Advice.GIVE_A_STORE} or set LORAPOD_STORE to {_ACCEPTED_FORMS}. Or set HF_TOKEN to a token with write "
        f"access ({lookups.TOKENS_PAGE}), and lorapod creates a private repo.",
    )


def resolve_store(services: Services, url: str, volume: str | None) -> StoreAccess:
    """Work out how this computer reaches a worker's store. A folder is accepted only on the network volume."""
    if is_link(url):
        return StoreAccess(url=str(parse_store_url(url, "The store")))
    folder = PurePosixPath(posixpath.normpath(url))
    if not (volume and folder.is_relative_to(VOLUME_MOUNT)):
        raise JobError(
            "invalid_request",
            f"The store {url} is on the worker's own disk, which is erased when the worker shuts down. Use "
            f"{_ACCEPTED_FORMS}.",
        )
    data_center = require_data_center(services, volume)
    s3_url = services.settings.runpod_s3_url or f"https://s3api-{data_center.lower()}.runpod.io"
    if data_center.upper() not in _DATA_CENTERS_WITH_S3 and not _answers_like_s3(s3_url):
        raise JobError(
            "invalid_request",
            f"The network volume {volume} is in {data_center}, where no S3 API answers, so this computer could not "
            "follow the job or download its LoRA. Keep the volume for the weights, and use s3://bucket/prefix or "
            f"hf://owner/repo as the store. Or use a volume in one of {', '.join(_DATA_CENTERS_WITH_S3)}.",
        )
    return StoreAccess(url=str(folder), volume=volume, s3_url=s3_url)


def require_data_center(services: Services, volume: str) -> str:
    """Return the data centre of a network volume. Raise if there is no such volume."""
    data_center = services.recent.get(("data centre", volume), lambda: services.rest.data_center_of(volume))
    if data_center is None:
        raise JobError(
            "invalid_request", f"RunPod has no network volume {volume}. Copy the volume's id from RunPod's console."
        )
    return data_center


def _answers_like_s3(url: str) -> bool:
    """Tell whether a server at the address accepts a request without keys, or refuses it for their lack."""
    try:
        with httpx2.Client(timeout=15) as client:
            return client.get(url).status_code in (200, 400, 401, 403)
    except httpx2.HTTPError:
        return False
