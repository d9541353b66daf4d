"""`store://` sources: files that a client has put in the job's store, which the worker reads with its own keys."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorapod.config.job_file import parse_process
from lorapod.core.errors import JobError
from lorapod.core.urls import is_stored
from lorapod.core.validation import format_value
from lorapod.formats.records import INPUT_PREFIX
from lorapod.preflight.dataset import SourceGoneError
from lorapod.preflight.validate import CheckedJob
from lorapod.stores.client import StoreClient

_INPUT_KEY = re.compile(rf"{INPUT_PREFIX}[\w.-]{{1,200}}", re.ASCII)
_PATH_FIELD = re.compile(r"(folder|control|mask|pretrained_lora)_path|ctrl_img(_\d)?")  # those that may hold one


def input_key(field: str, source: str) -> str:
    """Return the key that a `store://` source names. Raise unless it is one of a client's uploads."""
    _, _, key = source.strip().partition("://")
    if not _INPUT_KEY.fullmatch(key):
        raise JobError(
            "invalid_request", f"{field} {format_value(source)} must have the form store://{INPUT_PREFIX}<file name>."
        )
    return key


async def with_stored_inputs(job: CheckedJob, store: StoreClient, folder: Path) -> CheckedJob:
    """Download the job's `store://` inputs into `folder`, and return the job with local paths in their place."""
    downloads: dict[str, Path] = {}

    def localise(field: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: localise(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [localise(field, item) for item in value]
        if not (isinstance(value, str) and is_stored(value) and _PATH_FIELD.fullmatch(field)):
            return value
        key = input_key(field, value)
        downloads[key] = folder / Path(key).name
        return str(downloads[key])

    block = localise("", job.block)
    if not downloads:
        return job
    missing = downloads.keys() - set(await store.get(downloads))
    if missing:
        raise SourceGoneError("dataset", f"{store.job_url}/{min(missing)} does not exist. Send the job's files again.")
    return replace(job, block=block, process=parse_process(block))
