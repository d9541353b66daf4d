"""What is kept of `generate` requests, of which an app makes many."""

import shutil
from pathlib import Path

from lorapod.client.job_folders import JobHistory

_KEPT_FETCHED = 20
_UNFETCHED_SECONDS = 7 * 24 * 3600  # how long the pictures of a request that nobody waited for can be pulled


def forget_old(history: JobHistory, now: float) -> None:
    """Delete the folders of the ended requests that nobody needs any more. Call this inside `locked_for_adding`."""
    ended = [(folder, record) for folder, record in history.entries() if record.has_ended]
    ended.sort(key=lambda entry: entry[1].looked)
    fetched = [folder for folder, record in ended if record.is_fetched]
    expired = [folder for folder, record in ended if now - record.looked > _UNFETCHED_SECONDS]
    for folder in [*fetched[:-_KEPT_FETCHED], *expired]:
        shutil.rmtree(folder.path, ignore_errors=True)


def tries_folder(console_folder: Path, job_id: str) -> Path:
    """Return where the console keeps the pictures that it generates with a job. They outlast the requests' records."""
    return console_folder / "tries" / job_id
