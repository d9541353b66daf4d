"""Finding a job's saves and settings in its store, and downloading a save. The job need not have finished."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lorapod.core.errors import JobError
from lorapod.core.files import sha256
from lorapod.formats import records
from lorapod.formats.lora_file import step_of
from lorapod.formats.pod_order import RecoveredSave
from lorapod.formats.records import SavedLora, StoredAttempt, StoredResult, StoredSave, StoredSettings
from lorapod.formats.safetensors_header import HeaderError, header_bytes, read_header
from lorapod.run_state.job_settings import JobSettings, parse_settings, settings_from_job_file
from lorapod.run_state.saves import JobSaves, OwnRecords, list_saves

_JOB_FILE_KEY = "config.yaml"
_RECOVERED = "recovered"
_RECOVERED_RECORD = "save.json"


class StoreReader(Protocol):
    """The part of `StoreClient` that is needed here."""

    job_url: str

    async def keys(self, folder: str, *, deep: bool = False) -> list[str]: ...

    async def read(self, keys: Sequence[str]) -> dict[str, bytes]: ...

    async def get(self, files: Mapping[str, Path]) -> list[str]: ...


@dataclass(frozen=True)
class TrainedJob:
    """The job that owns a name in a store."""

    saves: JobSaves
    settings: JobSettings


async def find_job(store: StoreReader, name: str) -> TrainedJob:
    """Find the job that owns a name, for a caller who has nothing but the name. Raise if it has saved no LoRA."""
    attempts, result = await _read_records(store)
    owner = max((attempt for attempt in attempts if attempt.claim), key=lambda each: each.rank, default=result)
    if owner is None:
        raise JobError("invalid_request", f"There is no job at {store.job_url}. Check its name and its store.")
    own_records = OwnRecords.of(name, owner.fingerprint, attempts, result)
    saves = await find_saves(store, own_records)
    saves.loras_at(None)  # raises if there are none
    return TrainedJob(saves, await read_settings(store, own_records))


async def is_job_deleted(store: StoreReader) -> bool:
    """Tell whether a job that was found in the store has lost all its records since."""
    attempts, result = await _read_records(store)
    return result is None and all(attempt.ended == records.DELETED for attempt in attempts)


async def _read_records(store: StoreReader) -> tuple[list[StoredAttempt], StoredResult | None]:
    keys = await store.keys(f"{records.ATTEMPT_PREFIX}*")
    files = await store.read([*keys, records.RESULT_KEY])
    attempts = [attempt for key in keys if (attempt := records.parse_record(StoredAttempt, key, files))]
    return attempts, records.parse_record(StoredResult, records.RESULT_KEY, files)


async def find_saves(
    store: StoreReader, own_records: OwnRecords, *, known: StoredSave | None = None, may_list: bool = True
) -> JobSaves:
    """Find the saves of the job that has these records. `known` is a save that is proved to be in the store.

    Unless the store `may_list` its LoRAs, the records are taken at their word.
    """
    folders = [f"{_RECOVERED}/{run_id}/" for run_id in own_records.run_ids]
    if may_list:
        keys = {*await store.keys(""), *await store.keys(_RECOVERED, deep=True)}
        folders = [folder for folder in folders if any(key.startswith(folder) for key in keys)]
    else:
        latest = own_records.latest_list
        keys = {lora.key for lora in latest.loras} if latest else set(own_records.loras())

    files = await store.read([folder + _RECOVERED_RECORD for folder in folders])
    recovered: dict[str, StoredSave | None] = {}
    for folder in folders:
        record = records.parse_record(RecoveredSave, folder + _RECOVERED_RECORD, files)
        recovered[folder] = record.save if record else None
    if not may_list:
        for folder, save in (recovered | {"": known}).items():
            keys.update(folder + lora.file for lora in (save.loras + save.picks if save else []))
    return list_saves(own_records, keys, known=known, recovered=recovered)


async def read_settings(store: StoreReader, own_records: OwnRecords) -> JobSettings:
    """Read the settings of a job's latest attempt. The first release stored them only in its job file."""
    sources: list[StoredAttempt | StoredResult] = [*filter(None, [own_records.result]), *own_records.claims]
    settings: StoredSettings | None = next((each.settings for each in reversed(sources) if each.settings), None)
    if settings is None and sources:
        job_file = (await store.read([_JOB_FILE_KEY])).get(_JOB_FILE_KEY, b"")
        settings = settings_from_job_file(job_file, sources[-1].fingerprint)
    if settings is None:
        raise JobError(
            "store",
            f"The settings of {store.job_url} cannot be read, because its records and its {_JOB_FILE_KEY} are missing "
            "or damaged. Download the LoRA, and use it as a file.",
        )
    return parse_settings(settings)


async def fetch_lora(store: StoreReader, lora: SavedLora, folder: Path) -> Path:
    """Download a LoRA into a new folder, and return its path. If this raises, the caller must delete the folder."""
    path = folder / Path(lora.file).name
    found = await store.get({lora.key: path})
    if not await asyncio.to_thread(is_intact, path, lora):
        problem = "does not match its checksum" if found else "is missing"
        raise JobError("store", f"{store.job_url}/{lora.key} {problem}. Try again, or choose another step.")
    return path


def is_intact(path: Path, lora: SavedLora) -> bool:
    """Tell whether a download is that LoRA. If no record has its checksum, the one in its own metadata is used."""
    if not path.is_file():
        return False
    if lora.sha256:
        return sha256(path) == lora.sha256
    try:
        checksum = read_header(path).metadata.get("modelspec.hash_sha256")
    except HeaderError:
        return False
    if checksum is None:  # ostris/ai-toolkit writes none, so only the file's length is known to be right
        return True
    with path.open("rb") as file:
        file.seek(header_bytes(file.read(64)))
        return checksum == f"0x{hashlib.file_digest(file, 'sha256').hexdigest()}" and step_of(path) == lora.step
