"""Listing and downloading the saves of one of this computer's jobs."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lorapod.client.download import locate_saves, pull_saves, validated_saves
from lorapod.client.job_records import JobRecord
from lorapod.client.job_store import JobStore
from lorapod.client.own_files import OwnFiles
from lorapod.core.results import Result
from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.records import Save
from lorapod.models import Expert
from lorapod.run_state.job_settings import JobSettings
from lorapod.run_state.recommendation import Recommendation
from lorapod.run_state.saves import JobSaves, dump_saves, save_of_result


def find_saves(record: JobRecord, own_files: OwnFiles, store: JobStore, result: Result, *, is_quick: bool) -> JobSaves:
    """Find the job's saves in its store. `result` is its newest.

    A network volume can take minutes to list LoRAs. It is listed only if the records do not, and never if `is_quick`.
    """
    records = own_files.records()
    if records is None:
        return JobSaves(name=record.name, saves=[], loras=[])
    is_at_top = own_files.owns_folder and not record.recovered_folder_of(result)
    may_list = not record.store.volume or not (is_quick or records.latest_list)
    return store.find_saves(records, known=save_of_result(result) if is_at_top else None, may_list=may_list)


def with_absolute_weights(settings: JobSettings, record: JobRecord) -> JobSettings:
    """Count a local job's paths from the folder that it started in. Anywhere else, models/flux is a Hub repo."""
    if record.where != "local" or not record.cwd:
        return settings
    start = Path(record.cwd)
    return settings.with_weights(lambda source: str(start / source) if os.path.lexists(start / source) else source)


def saves_of_result(record: JobRecord, own_files: OwnFiles, store: JobStore, result: Result, folder: Path) -> Result:
    """Return a fetched result with its recommendation and its `saves`, whose paths are this computer's."""
    result = Recommendation().fields() | result
    if result.get("saves"):
        saves = validated_saves(result)
        links = {lora["file"]: lora["url"] for save in result["saves"] for lora in save["loras"] if "url" in lora}
        return result | {"saves": locate_saves(store, saves, links, folder)}
    if not result["loras"]:
        return result | {"saves": []}
    found = find_saves(record, own_files, store, result, is_quick=True)
    return result | {"saves": describe_saves(store, found.for_result(result), folder)} | found.recommendation.fields()


def describe_saves(store: JobStore, saves: list[Save], folder: Path) -> list[dict[str, Any]]:
    """Return saves as a result has them, with new links."""
    return locate_saves(store, saves, _links(store, saves), folder)


def fetch_saves(
    store: JobStore, found: JobSaves, steps: Iterable[int] | None, folder: Path, on_file: Callable[[str], None]
) -> list[dict[str, Any]]:
    """Download the saves of these steps, or all of them for None. If a step is unknown, nothing is downloaded."""
    found.loras_at(None)  # raises if there are no saves
    wanted = {save.step for save in found.saves} if steps is None else set(steps)
    for step in sorted(wanted):
        found.loras_at(step)
    saves = [save for save in found.saves if save.step in wanted]

    # Only the newest save may have the final LoRA's name. A pod may have recovered a later one than the store's.
    outputs = OutputFolder(folder, found.name)
    newest_final = max((save.step for save in found.saves if _is_final(outputs, save)), default=None)
    paths = {}
    for save in saves:
        for lora in save.loras:
            paths[lora.key] = folder / lora.file
            if _is_final(outputs, save) and save.step != newest_final:
                paths[lora.key] = outputs.lora(Expert(name=lora.expert), save.step)
    pulled = pull_saves(store, saves, paths, folder, on_file)
    return dump_saves(pulled, _links(store, saves), lambda lora: paths[lora.key])


def _is_final(outputs: OutputFolder, save: Save) -> bool:
    return None in outputs.saves_among(lora.file for lora in save.loras)


def _links(store: JobStore, saves: list[Save]) -> dict[str, str]:
    return store.links([lora.key for save in saves for lora in save.loras])
