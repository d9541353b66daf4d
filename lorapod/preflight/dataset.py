"""From a request's sources to checked datasets on this machine."""

import asyncio
import copy
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorapod.config.job_file import parse_process
from lorapod.config.presets import Block
from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import JobError
from lorapod.core.limits import Budget
from lorapod.core.settings import Settings
from lorapod.core.urls import is_link, label
from lorapod.core.validation import as_list
from lorapod.data.items import ScannedDataset
from lorapod.data.scan import scan_datasets
from lorapod.preflight.validate import CheckedJob
from lorapod.process.subtask import ask_child
from lorapod.run_state.fingerprint import digest
from lorapod.sources import fetch_task, inline, lora
from lorapod.sources.folder import Folder

_FIELDS = {"folder_path": "dataset_path", "control_path": "control_path", "mask_path": "mask_path"}


class SourceGoneError(JobError):
    """A source is missing or could not be fetched, as opposed to holding something wrong."""


def sources_of(block: Block) -> Iterator[tuple[str, str]]:
    """Each source, and the param that names it."""
    for dataset in block["datasets"]:
        for key, field in _FIELDS.items():
            value = dataset.get(key) or []
            yield from ((source, field) for source in as_list(value))


def sources_digest(job: CheckedJob) -> str:
    """Of how the request names what it learns from, whatever lies there now."""
    return digest([list(sources_of(job.block)), job.params.dataset_files, job.process.network.pretrained_lora_path])


async def with_pretrained(block: Block, folder: Path, stop: asyncio.Event) -> Block:
    """The block with a local file in place of each link to a LoRA to start from."""
    paths = as_list(block["network"].get("pretrained_lora_path") or [])
    if not (links := [path for path in paths if path and is_link(path)]):
        return block
    env = {lora.ORDER_VARIABLE: lora.LoraFetchTask(links=links, folder=folder).model_dump_json()}
    found = await ask_child([lora.__name__], what="Fetching the LoRA", code="weights", stop=stop, env=env)
    local = {link: str(found[str(index)]) for index, link in enumerate(links)}
    network = block["network"]
    return block | {"network": network | {"pretrained_lora_path": _replaced(network["pretrained_lora_path"], local)}}


async def fetch_and_scan(
    job: CheckedJob, folder: Path, settings: Settings, stop: asyncio.Event
) -> tuple[Block, list[ScannedDataset]]:
    """The block with a local folder in place of each source, so that no link goes any further, and its datasets."""
    block, own = copy.deepcopy(job.block), None
    if (files := job.params.dataset_files) is not None:
        own = Folder(folder / "inline", Budget(settings.limits))
        await asyncio.to_thread(inline.write_files, files, own)
        block["datasets"][0]["folder_path"] = str(own.root)
    wanted = {
        source: f"{field} ({label(source)})"
        for source, field in sources_of(block)
        if is_link(source) or os.path.isfile(source) or (own and source == str(own.root))  # noqa: PTH113
    }
    unfetched: dict[str, str] = {}
    if wanted:
        paths = await fetch_sources(wanted, folder, stop, own.root if own else None)
        unfetched = {source: path.read_text(encoding="utf-8") for source, path in paths.items() if path.is_file()}
        local = {source: str(path) for source, path in paths.items() if source not in unfetched}
        for dataset in block["datasets"]:
            dataset |= {key: _replaced(dataset[key], local) for key in _FIELDS if dataset.get(key)}
    try:
        return block, await _scan(job, block, unfetched, settings, stop)
    except JobError as error:
        if unfetched or not all(os.path.exists(source) for source, _ in sources_of(block)):  # noqa: PTH110
            raise SourceGoneError(error.code, str(error)) from None
        raise


async def fetch_sources(
    sources: dict[str, str], folder: Path, stop: asyncio.Event, inline: Path | None = None
) -> dict[str, Path]:
    """Each source's folder, or else a file that says what is wrong with it."""
    env = {
        fetch_task.ORDER_VARIABLE: fetch_task.FetchTask(sources=sources, folder=folder, inline=inline).model_dump_json()
    }
    found = await ask_child([fetch_task.__name__], what="Fetching the dataset", code="dataset", stop=stop, env=env)
    return {source: found[str(index)] for index, source in enumerate(sources)}


def _replaced(value: Any, local: dict[str, str]) -> Any:
    return local.get(value, value) if isinstance(value, str) else [local.get(source, source) for source in value]


async def _scan(
    job: CheckedJob, block: Block, unfetched: dict[str, str], settings: Settings, stop: asyncio.Event
) -> list[ScannedDataset]:
    """On a thread, which a stop or a cancel ends at the next file."""
    abandoned = threading.Event()
    scan = asyncio.ensure_future(
        asyncio.to_thread(scan_datasets, settings, job.model, parse_process(block), abandoned, unfetched)
    )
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
