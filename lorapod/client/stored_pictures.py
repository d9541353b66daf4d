"""A `generate` request's files in its store: the uploads that it reads, and the pictures and result that it leaves."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import PurePosixPath

from lorapod.client.job_folders import JobFolder
from lorapod.client.job_records import JobRecord, JobRun
from lorapod.client.job_store import JobStore
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.formats.checkpoint import require_known_format
from lorapod.formats.generated_folder import RESULT_FORMAT, SHARED_NAME, GeneratedFolder
from lorapod.formats.records import RESULT_KEY
from lorapod.formats.request_digest import PROGRESS_KEY, request_digest

_PICTURE_SUFFIXES = (".png", ".mp4")
_REMOVAL_SECONDS = 15


class StoredPictures:
    """What one request's worker has written. Close it after use."""

    def __init__(self, services: Services, job_folder: JobFolder, record: JobRecord) -> None:
        self._record = record
        self._sent = job_folder.read_requests().sent
        # A request that another computer sent is known only by its result.
        job_name = self._sent["params"].get("name") if self._sent else (record.result or {}).get("job_name")
        is_plain_name = isinstance(job_name, str) and job_name[:1].isalnum() and not {"/", "\\"} & set(job_name)
        self._name = job_name if is_plain_name else None
        self.store: JobStore = services.open_store(record.store, self._name or SHARED_NAME)

    def close(self) -> None:
        self.store.close()

    def folders_of_equal_requests(self) -> list[str]:
        """Return the ids of the folders that requests with the same `input` have written to."""
        return list(dict.fromkeys(PurePosixPath(key).parent.name for key in self._keys_of_equal_requests()))

    def result(self) -> Result | None:
        """Return the result, which a worker stores last."""
        key = next((key for key in self.keys() if PurePosixPath(key).name == RESULT_KEY), None)
        if key is None:
            return None
        try:
            result = json.loads(self.store.read(key)[key])
            require_known_format(result.pop("format"), RESULT_FORMAT, key)
            result.pop(PROGRESS_KEY, None)
            needed = {"error", "code"} if result["status"] == "error" else {"finished", "stop_reason"}
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
        return result if needed <= result.keys() else None

    def images(self) -> list[dict[str, str]]:
        """Return the pictures of a worker that has left no result. Only their keys are known."""
        return [{"file": key} for key in self.keys() if key.endswith(_PICTURE_SUFFIXES)]

    def keys(self) -> list[str]:
        """Return the keys of all that the worker has written."""
        if not self._record.runs:
            return []
        run = self._record.runs[-1]
        if self._record.where == "pod":  # A pod lowers the request's limits, so only the end of the id is known.
            id_end = GeneratedFolder.of(self._name, "", run.token).id
            return sorted(key for key in self._keys_from("") if PurePosixPath(key).parent.name.endswith(id_end))
        job_id = run.token if self._record.where == "local" else run.id
        if job_id:
            folder = GeneratedFolder.of(self._name, request_digest(self._sent), job_id)
            return sorted(self.store.keys(folder.prefix.removesuffix("/")))
        return self._keys_without_id(run)

    def _keys_without_id(self, run: JobRun) -> list[str]:
        """Find the folder of a request whose id RunPod's lost reply had."""
        keys = [key for key in self._keys_of_equal_requests() if PurePosixPath(key).parent.name not in run.earlier]
        return [key for key in keys if PurePosixPath(key).parent == PurePosixPath(keys[0]).parent]

    def _keys_of_equal_requests(self) -> list[str]:
        digest_part, _, _ = GeneratedFolder.of(self._name, request_digest(self._sent), "").id.partition("-")
        return self._keys_from(digest_part)

    def _keys_from(self, id_start: str) -> list[str]:
        start = GeneratedFolder(self._name or SHARED_NAME, id_start).prefix.removesuffix("/")
        return sorted(self.store.keys(f"{start}*", deep=True))


def remove_uploads(services: Services, access: StoreAccess, keys: Sequence[str]) -> bool:
    """Delete a request's uploads, which no other request shares. Return whether they are gone."""
    if not keys:
        return True
    with contextlib.suppress(JobError), contextlib.closing(services.open_store(access, SHARED_NAME)) as store:
        store.put({}, keys, seconds=_REMOVAL_SECONDS)
        return True
    return False
