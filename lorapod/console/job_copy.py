"""The console's copy of a job's files. Each job has a folder of its own, even if another has the same name."""

import contextlib
import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lorapod.client import Job
from lorapod.client.download import has_checksum
from lorapod.core.file_names import path_below
from lorapod.core.results import Result
from lorapod.formats.output_folder import OutputFolder, parse_preview_key
from lorapod.formats.records import RESULT_KEY
from lorapod.report.page import REPORT


def job_url(job_id: str) -> str:
    return f"/jobs/{quote(job_id, safe='')}"


def file_url(job_id: str, relative_path: str) -> str:
    """Return the address of a job's file, such as a preview's or a LoRA's `file`.

    A link to it needs no `download` attribute. With one, the browser would hide the message about a missing file.
    """
    return f"{job_url(job_id)}/files/{quote(relative_path)}"


class JobCopy:
    """The files of one job on this computer. Only `download` uses the network.

    Attributes:
        out: What to pass as `out` to the job's `fetch`, `fetch_saves` and `glimpse`.
        folder: The folder that these fill.
    """

    def __init__(self, job: Job, output: Path) -> None:
        self._job = job
        # A job that generates has a name that no other has, and its pictures leave the store once they are fetched.
        self.out = output / job.id if job.action == "train" else job.folder.parent
        self.folder = self.out / job.name

    def result(self) -> Result | None:
        """Return the newest result that is known: the one that was downloaded, or else the one in the job's record."""
        results = [result for result in (self.downloaded_result(), self._job.status.result) if result]
        with_loras = [result for result in results if result.get("loras") and self._job.action == "train"]
        return max(with_loras, key=lambda result: (result["steps_done"], result["finished"]), default=None)

    def downloaded_result(self) -> Result | None:
        return _read_result(self.folder)

    def find(self, relative_path: str) -> Path | None:
        """Return a file of the job if it is on this computer, and is as the job's result describes it.

        The job's usual output folder may be shared with others of its name. A file there counts only with a proof.
        """
        if not _is_plain(relative_path):
            return None
        result = self.result() or {}
        checksum = _checksums(result).get(relative_path)
        folders = [self.folder]
        if checksum or (relative_path == REPORT and _has_same_loras(result, _read_result(self._job.folder))):
            folders.append(self._job.folder)
        for folder in folders:
            path = path_below(folder, relative_path)
            with contextlib.suppress(OSError):  # The name may be too long for a file.
                if path.is_file() and path.resolve().is_relative_to(folder.resolve()) and has_checksum(path, checksum):
                    return path
        return None

    def captions_folder(self) -> Path | None:
        """Return the folder of the captions that were written when the job started, if it is on this computer."""
        folders = [self.folder]
        if _has_same_loras(self.result() or {}, _read_result(self._job.folder)):
            folders.insert(0, self._job.folder)  # The user may have corrected those.
        return next((folder / "captions" for folder in folders if (folder / "captions").is_dir()), None)

    def download(self, relative_path: str) -> None:
        """Download a LoRA, a preview or the report from the job's store. Do nothing for any other path."""
        job = self._job
        if job.action != "train" or not _is_plain(relative_path):
            return
        result = self.result() or {}
        steps = list(OutputFolder(self.folder, job.name).saves_among([relative_path]))
        result_loras = [lora["file"] for lora in [*result.get("loras", []), *(result.get("last_loras") or [])]]
        if relative_path.startswith("samples/") and parse_preview_key(relative_path):
            job.glimpse(self.out)
        elif steps and steps[0] is not None:
            job.fetch_saves([steps[0]], self.out)
        elif steps or relative_path in (REPORT, *result_loras):
            job.fetch(self.out, recover=False)


def _is_plain(relative_path: str) -> bool:
    return "\0" not in relative_path and all(part and not part.startswith(".") for part in relative_path.split("/"))


def _read_result(folder: Path) -> Result | None:
    try:
        result = json.loads((folder / RESULT_KEY).read_bytes())
    except (OSError, ValueError):
        return None
    return result if isinstance(result, dict) else None


def _checksums(result: Result) -> dict[str, str | None]:
    """Return the checksum of each LoRA and preview that a result lists, by its file."""
    entries: list[dict[str, Any]] = [lora for save in result.get("saves") or [] for lora in save["loras"]]
    entries += [entry for key in ("samples", "last_loras", "loras") for entry in result.get(key) or []]
    return {entry["file"]: entry.get("sha256") for entry in entries}


def _has_same_loras(result: Result, other: Result | None) -> bool:
    checksums = [[lora.get("sha256") for lora in each.get("loras") or []] for each in (result, other or {})]
    return bool(checksums[0]) and checksums[0] == checksums[1]
