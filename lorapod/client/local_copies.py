"""Deleting the copies of a job's files that this computer has downloaded. A file goes only if it is proved a copy."""

import contextlib
import json
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lorapod.client.job_folders import JobFolder
from lorapod.client.job_records import JobRecord
from lorapod.client.job_store import JobStore
from lorapod.core.errors import JobError
from lorapod.core.file_names import original_name
from lorapod.core.files import sha256
from lorapod.formats import records
from lorapod.formats.job_keys import COMMON_KEYS, job_keys
from lorapod.formats.records import OWNER_FILE, RESULT_KEY, FolderOwner
from lorapod.run_state.erasure import Erased
from lorapod.stores.base import StoreError
from lorapod.stores.folder import FolderStore

_FOLDER_LIST = "downloads.jsonl"


def note_download_folder(job_folder: JobFolder, folder: Path) -> None:
    """Remember a folder, other than the job's usual one, to which its files are downloaded."""
    if folder not in _noted_folders(job_folder):
        with contextlib.suppress(OSError), (job_folder.path / _FOLDER_LIST).open("a") as file:
            file.write(json.dumps(str(folder)) + "\n")


def download_folders(job_folder: JobFolder, record: JobRecord) -> set[Path]:
    return {Path(record.out, record.name), *_noted_folders(job_folder)}


def checksums_in(value: Any) -> set[str]:
    """Return the checksums of all the files that a result or a record lists."""
    if isinstance(value, list):
        return {checksum for item in value for checksum in checksums_in(item)}
    if not isinstance(value, dict):
        return set()
    own = {value["sha256"]} if isinstance(value.get("sha256"), str) else set()
    return own | checksums_in(list(value.values()))


def erase_downloads(
    folder: Path, checksums: Collection[str], store: JobStore | None, attempt_ids: Collection[str]
) -> Erased:
    """Delete the files that have one of the checksums, or that are the same as the store's file of that name.

    A folder that one of the attempts has trained in loses all of its job's files.
    """
    sizes = _inventory(folder)
    candidates = job_keys(folder.name, sizes)
    owner_file = {OWNER_FILE: (folder / OWNER_FILE).read_bytes()} if OWNER_FILE in sizes else {}
    owner = records.parse_record(FolderOwner, OWNER_FILE, owner_file)
    if owner and owner.attempt in attempt_ids:
        keys = set(candidates)
    else:
        listed = [key for key in sizes if "/" not in key or key in candidates]
        keys = {key for key in listed if sha256(folder / key) in checksums}
        if RESULT_KEY in sizes and _lists_only(folder / RESULT_KEY, checksums):
            keys |= COMMON_KEYS.intersection(candidates) | {RESULT_KEY}
        if store:
            keys |= _same_as_stored(folder, (set(candidates) | COMMON_KEYS.intersection(sizes)) - keys, store)
    erased = _erase(folder, {key: sizes[key] for key in keys})
    erased.note_kept(sizes.keys() - keys, folder)
    return erased


def erase_folder(folder: Path) -> Erased:
    """Delete a folder that is all lorapod's."""
    return _erase(folder, _inventory(folder))


def _noted_folders(job_folder: JobFolder) -> list[Path]:
    folders = []
    with contextlib.suppress(OSError):
        for line in (job_folder.path / _FOLDER_LIST).read_text().splitlines():
            with contextlib.suppress(ValueError):  # A full disk has cut it short.
                folders.append(Path(json.loads(line)))
    return folders


def _lists_only(result_file: Path, checksums: Collection[str]) -> bool:
    """Tell whether a downloaded result is the job's, by the checksums of its files."""
    try:
        listed = checksums_in(json.loads(result_file.read_bytes()))
    except ValueError:
        return False
    return bool(listed) and listed <= set(checksums)


def _same_as_stored(folder: Path, keys: set[str], store: JobStore) -> set[str]:
    with tempfile.TemporaryDirectory(prefix="lorapod-") as scratch:
        local_keys = {original_name(key): key for key in keys}
        paths = {key: Path(scratch, str(number)) for number, key in enumerate(local_keys)}
        return {local_keys[key] for key in store.get(paths) if sha256(paths[key]) == sha256(folder / local_keys[key])}


def _inventory(folder: Path) -> dict[str, int]:
    try:
        return FolderStore(folder).inventory("")
    except StoreError as error:
        raise _cannot_delete(folder, error) from None


def _erase(folder: Path, sizes: dict[str, int]) -> Erased:
    try:
        FolderStore(folder).erase(list(sizes))
    except StoreError as error:
        raise _cannot_delete(folder, error) from None
    return Erased(len(sizes), sum(sizes.values()))


def _cannot_delete(folder: Path, error: StoreError) -> JobError:
    return JobError(
        "invalid_request",
        f"The files in {folder} cannot be deleted ({error.cause}). Fix that, and delete the job again.",
    )
