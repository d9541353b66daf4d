"""A webhook's address, and the hints in a delivery. RunPod signs none, so a delivery only says where to look."""

import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from lorapod.core.errors import JobError
from lorapod.formats.submission import RUNPOD_ID


def check_webhook(url: str, endpoint: str | None) -> None:
    """Raise unless RunPod can call the address for this job. No message quotes it, as it may hold a token."""
    if not endpoint:
        raise JobError(
            "invalid_request",
            "RunPod calls a webhook only for a job on an endpoint. Give an endpoint (--endpoint), or remove the "
            "webhook and follow the job.",
        )
    if not (isinstance(url, str) and _is_web_address(url)):
        raise JobError("invalid_request", "The webhook must be an address such as https://example.com/hook.")


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname) and url.isprintable() and " " not in url


@dataclass(frozen=True)
class WebhookDelivery:
    """What the body of a webhook's call claims. None of it is proved."""

    runpod_id: str
    job_name: str | None
    is_generate: bool

    @classmethod
    def parse(cls, body: bytes | str | dict[str, Any]) -> "WebhookDelivery":
        try:
            values = json.loads(body) if isinstance(body, bytes | bytearray | str) else body
        except (ValueError, RecursionError):
            values = None
        runpod_id = text_at(values, "id")
        if not (runpod_id and re.fullmatch(RUNPOD_ID, runpod_id)):
            raise JobError("invalid_request", "This is no delivery of RunPod's, which is JSON with the id of a job.")
        # A run that was cancelled or timed out has no output, but RunPod sends its input back.
        job_name = text_at(values, "output", "job_name") or text_at(values, "input", "params", "name")
        return cls(runpod_id, job_name, is_generate=text_at(values, "input", "action") == "generate")


def text_at(values: Any, *keys: str) -> str | None:
    """Return the text under a path of keys in JSON of any shape, or None."""
    for key in keys:
        values = values.get(key) if isinstance(values, dict) else None
    return values if isinstance(values, str) else None
