"""Reading a dataset for the Data tab, which shows every file, including those that cannot be trained."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lorapod.client.sync import wait
from lorapod.config.request import parse_request
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.data.items import ScannedDataset
from lorapod.data.scan import scan_datasets
from lorapod.preflight.dataset import asked_block, fetch_sources
from lorapod.preflight.validate import CheckedJob, check_request


@dataclass(frozen=True)
class ConsoleScan:
    """A scanned dataset, with the job whose settings decide how its images are cropped."""

    job: CheckedJob
    dataset: ScannedDataset


def scan_first_dataset(settings: Settings, request: dict[str, Any]) -> ConsoleScan:
    """Scan the request's first dataset, which must be a folder. Raise JobError if nothing in it can be trained."""
    params = request["params"] | {"skip_bad_files": True}
    parsed = parse_request(request | {"params": params}, settings.forced_params)
    job = check_request(settings, parsed.known_model(), parsed.params, "survey", Redactor())
    process = job.process.model_copy(update={"datasets": job.process.datasets[:1], "validation": None})
    subsets = scan_datasets(settings, job.model, process, asked=asked_block(job))
    as_one = replace(
        subsets[0],
        items=list({item.name: item for subset in subsets for item in subset.items}.values()),
        skipped=[entry for subset in subsets for entry in subset.skipped],
        warnings=[warning for subset in subsets for warning in subset.warnings],
        notes={name: notes for subset in subsets for name, notes in subset.notes.items()},
    )
    return ConsoleScan(job, as_one)


def unpack(source: str, title: str, scratch: Path) -> Path:
    """Fetch and unpack a link or an archive below `scratch`, and return its folder. Errors call it `title`."""
    return wait(fetch_sources({source: title}, scratch, asyncio.Event()))[source]
