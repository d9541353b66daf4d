"""A dataset as its owner looks at it before a job: every file, also those that cannot be trained."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.client.sync import wait
from lorapod.config.request import parse_request
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.data.items import ScannedDataset
from lorapod.data.scan import scan_datasets
from lorapod.preflight.dataset import fetch_sources
from lorapod.preflight.validate import CheckedJob, check_request


@dataclass(frozen=True)
class Survey:
    job: CheckedJob
    dataset: ScannedDataset


def survey(settings: Settings, request: dict[str, Any]) -> Survey:
    """Of the request's first dataset, which must be a folder. Raises if nothing in it can be trained."""
    parsed = parse_request(request | {"params": request["params"] | {"skip_bad_files": True}}, settings.forced_params)
    job = check_request(settings, parsed.known_model(), parsed.params, "survey", Redactor())
    first = job.process.model_copy(update={"datasets": job.process.datasets[:1], "validation": None})
    return Survey(job, scan_datasets(settings, job.model, first)[0])


def unpack(source: str, title: str, scratch: Path) -> Path:
    """Fetch and unpack a link or an archive below `scratch`, and return its folder. Errors call it `title`."""
    found = wait(fetch_sources({source: title}, scratch, asyncio.Event()))[source]
    if found.is_file():
        raise JobError("dataset", found.read_text(encoding="utf-8"))
    return found
