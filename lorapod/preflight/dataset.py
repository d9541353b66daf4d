"""Fetching a request's datasets and starting LoRAs to this machine, and scanning the datasets."""

import asyncio
import copy
import itertools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorapod.config.job_file import parse_process
from lorapod.config.presets import RawSection, load_preset, merge_params
from lorapod.config.schema import ProcessConfig
from lorapod.core.advice import param_name
from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import JobError
from lorapod.core.limits import DatasetBudget
from lorapod.core.settings import Settings
from lorapod.core.urls import is_link, label
from lorapod.core.validation import as_list
from lorapod.data.bad_files import BadFilesError
from lorapod.data.items import ScannedDataset
from lorapod.data.layout.dataset_toml import is_toml_file
from lorapod.data.layout.subset import OF_THE_SUBJECT
from lorapod.data.scan import scan_datasets
from lorapod.preflight.link_lists import LinkLists
from lorapod.preflight.validate import CheckedJob, private_folders
from lorapod.process.task import run_task
from lorapod.run_state.fingerprint import digest
from lorapod.sources import inline
from lorapod.sources.fetch_task import FetchResult, FetchTask, fetch_all, is_only_loose_files
from lorapod.sources.folder import BudgetedFolder
from lorapod.sources.lora import LoraFetchTask, fetch_loras

# The keys of a job file's dataset that hold sources, and the request's param for each.
_PARAM_BY_KEY = {"folder_path": "dataset_path", "control_path": "control_path", "mask_path": "mask_path"}


class SourceGoneError(JobError):
    """A source is missing or could not be fetched, as opposed to holding bad data."""


class _LinksGoneError(BadFilesError, SourceGoneError):
    """Some of a list's links could not be fetched."""


def sources_of(block: RawSection) -> Iterator[tuple[str, str]]:
    """Yield each source of the job's datasets, with the param that names it."""
    for dataset in block["datasets"]:
        for key, param in _PARAM_BY_KEY.items():
            for source in as_list(dataset.get(key) or []):
                yield source, param


def sources_digest(job: CheckedJob) -> str:
    """Return a digest of how the request names its datasets and starting LoRA. No source is read for it."""
    return digest([list(sources_of(job.block)), job.params.dataset_files, job.process.network.pretrained_lora_path])


async def with_pretrained(block: RawSection, folder: Path, stop: asyncio.Event) -> RawSection:
    """Download the LoRAs that the job starts from, and return the block with a local path in place of each link."""
    network = block["network"]
    sources = network.get("pretrained_lora_path") or []
    links = [source for source in as_list(sources) if source and is_link(source)]
    if not links:
        return block
    task = LoraFetchTask(links=links, folder=folder)
    paths = await run_task(fetch_loras, task, what="The LoRA download", code="weights", stop=stop)
    local_paths = {link: str(path) for link, path in zip(links, paths, strict=True)}
    return block | {"network": network | {"pretrained_lora_path": _with_local_paths(sources, local_paths)}}


async def fetch_and_scan(
    job: CheckedJob, folder: Path, settings: Settings, stop: asyncio.Event
) -> tuple[RawSection, list[ScannedDataset]]:
    """Fetch the job's datasets into `folder` and scan them.

    The returned block has a local folder in place of each source, so that no signed link is passed on. It has
    one dataset for each that is returned, which is more than the request has if a source has subsets.
    """
    block = copy.deepcopy(job.block)
    inline_folder = None
    if job.params.dataset_files is not None:
        inline_folder = folder / "inline"
        destination = BudgetedFolder(inline_folder, DatasetBudget(settings.limits))
        await asyncio.to_thread(inline.write_files, job.params.dataset_files, destination)
        block["datasets"][0]["folder_path"] = str(inline_folder)

    titles = _sources_to_fetch(block, inline_folder)
    lists = LinkLists(job)
    task = FetchTask(sources=titles, folder=folder, inline=inline_folder, links=lists.links)
    results = await _run_fetch_task(task, stop)
    missing = {result.folder: result.missing for result in results.values() if result.folder and result.missing}
    local_paths = {source: result.folder for source, result in results.items() if result.folder}
    problems = {source: result.problem for source, result in results.items() if result.problem}
    for dataset in block["datasets"]:
        for key in _PARAM_BY_KEY:
            if dataset.get(key):
                dataset[key] = _with_local_paths(dataset[key], local_paths)

    process = parse_process(block)
    try:
        datasets = lists.with_skipped_links(await _scan(job, process, problems, missing, settings, stop))
    except JobError as error:
        error.files = lists.with_origins(error.files)
        if isinstance(error, BadFilesError):
            error.datasets = lists.with_skipped_links(error.datasets)
            if missing:
                raise _LinksGoneError(str(error), error.files, error.datasets) from None
        if problems or not all(os.path.exists(source) for source, _ in sources_of(block)):  # noqa: PTH110
            gone = SourceGoneError(error.code, str(error))
            gone.files = error.files
            raise gone from None
        raise
    return block | {"datasets": list(_entries_of(datasets, block["datasets"]))}, datasets


def asked_block(job: CheckedJob) -> RawSection:
    """Return the job's block, with only those values of `datasets` and `train.batch_size` that the request sets."""
    preset = load_preset(job.model)
    preset["datasets"] = [{}]
    preset["train"].pop("batch_size", None)
    return merge_params(preset, job.params)


def _entries_of(datasets: list[ScannedDataset], entries: list[RawSection]) -> Iterator[RawSection]:
    """Yield each scanned dataset's entry for the job file: that of its source, with the keys that its layout sets."""
    for source, group in itertools.groupby(datasets, key=lambda dataset: dataset.source):
        subsets = list(group)
        for number, subset in enumerate(subsets):
            entry = entries[source] | subset.origin.keys
            if subset.origin.keys.get("is_reg"):
                entry = {key: value for key, value in entry.items() if key not in OF_THE_SUBJECT} | subset.origin.keys
            yield entry | {"subset": number} if len(subsets) > 1 else entry


async def fetch_sources(titles: dict[str, str], folder: Path, stop: asyncio.Event) -> dict[str, Path]:
    """Fetch and unpack sources into `folder`, and return the folder of each. Raise JobError if one of them fails.

    `titles` maps each source to what messages call it.
    """
    results = await _run_fetch_task(FetchTask(sources=titles, folder=folder), stop)
    folders = {}
    for source, result in results.items():
        if result.folder is None:
            raise JobError("dataset", str(result.problem))
        folders[source] = Path(result.folder)
    return folders


def _sources_to_fetch(block: RawSection, inline_folder: Path | None) -> dict[str, str]:
    """Return the sources that may have to be downloaded or unpacked, each with what messages call it."""
    titles = {}
    for source, param in sources_of(block):
        is_inline = inline_folder is not None and source == str(inline_folder)
        if param == "dataset_path" and is_toml_file(source):  # The scan reads it where it is.
            continue
        if is_inline or is_link(source) or os.path.isfile(source):  # noqa: PTH113
            titles[source] = f"{param_name(param)} ({label(source)})"
    return titles


async def _run_fetch_task(task: FetchTask, stop: asyncio.Event) -> dict[str, FetchResult]:
    """Run the task in a child process, and return the result for each of its sources."""
    if not task.sources:
        return {}
    if await asyncio.to_thread(is_only_loose_files, task):
        return dict(zip(task.sources, await asyncio.to_thread(fetch_all, task), strict=True))
    results = await run_task(fetch_all, task, what="The dataset download", code="dataset", stop=stop)
    return dict(zip(task.sources, results, strict=True))


def _with_local_paths(sources: Any, local_paths: dict[str, str]) -> Any:
    """Replace a source, or each source in a list, by its local path if it has one."""
    if isinstance(sources, str):
        return local_paths.get(sources, sources)
    return [local_paths.get(source, source) for source in sources]


async def _scan(
    job: CheckedJob,
    process: ProcessConfig,
    fetch_problems: dict[str, str],
    missing: dict[str, dict[str, str]],
    settings: Settings,
    stop: asyncio.Event,
) -> list[ScannedDataset]:
    """Scan the datasets on a thread. After a stop or a cancel, the thread ends at its next file."""
    abandoned = threading.Event()

    def read() -> list[ScannedDataset]:
        private = private_folders(settings) if settings.serverless else []
        asked = asked_block(job)
        return scan_datasets(
            settings,
            job.model,
            process,
            abandoned,
            fetch_problems,
            job.redactor,
            asked=asked,
            private_folders=private,
            missing=missing,
        )

    scan = asyncio.ensure_future(asyncio.to_thread(read))
    stopping = asyncio.ensure_future(stop.wait())
    try:
        await asyncio.wait([scan, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not scan.done():
            raise StoppedError
        return scan.result()
    finally:
        abandoned.set()
        stopping.cancel()
        scan.cancel()
