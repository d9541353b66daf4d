"""`store://` sources: files that a client has put in the job's own store, which the worker reaches with its keys."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorapod.config.job_file import parse_process
from lorapod.core.errors import JobError
from lorapod.core.urls import is_stored
from lorapod.core.validation import shown
from lorapod.formats.records import INPUT
from lorapod.preflight.dataset import SourceGoneError
from lorapod.preflight.validate import CheckedJob
from lorapod.stores.client import StoreClient

_KEY = re.compile(rf"{INPUT}[\w.-]{{1,200}}", re.ASCII)
_FILE_KEY = re.compile(r"(folder|control|mask|pretrained_lora)_path|ctrl_img(_\d)?")


async def with_stored_inputs(job: CheckedJob, store: StoreClient, folder: Path) -> CheckedJob:
    """The job with a local file in place of each."""
    wanted: dict[str, Path] = {}

    def local(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: local(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [local(name, item) for item in value]
        if not (isinstance(value, str) and is_stored(value) and _FILE_KEY.fullmatch(name)):
            return value
        if not _KEY.fullmatch(key := value.strip().partition("://")[2]):
            raise JobError("invalid_request", f"{name} {shown(value)} must have the form store://{INPUT}<file name>.")
        return str(wanted.setdefault(key, folder / Path(key).name))

    block = local("", job.block)
    if not wanted:
        return job
    if missing := wanted.keys() - set(await store.get(wanted)):
        raise SourceGoneError("dataset", f"{store.location}/{min(missing)} does not exist: send the job's files again.")
    return replace(job, block=block, process=parse_process(block))
