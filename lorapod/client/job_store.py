"""Blocking access to one job's folder in its store."""

import asyncio
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lorapod.client.store_access import StoreAccess
from lorapod.client.sync import wait
from lorapod.core.errors import JobError
from lorapod.core.files import sha256
from lorapod.formats import records
from lorapod.formats.records import StoredAttempt, StoredLora, StoredResult, StoredSave
from lorapod.hub import lookups
from lorapod.run_state import erasure, trained_job
from lorapod.run_state.job_settings import JobSettings
from lorapod.run_state.saves import JobSaves, OwnRecords
from lorapod.stores.base import Files, common_start
from lorapod.stores.client import StoreClient
from lorapod.stores.privacy import require_private
from lorapod.stores.shared_connection import SharedConnection

MIN_BYTES_PER_SECOND = 20e3  # A slower transfer counts as hung. The limit allows for a slow home connection.


class JobStore:
    """One job's folder in its store. A helper process, which all jobs share, does the transfers."""

    def __init__(self, access: StoreAccess, job_name: str, retry_seconds: float) -> None:
        self.location = replace(access.location(), is_seen_from_client=True)
        connection = SharedConnection(self.location, job_name)
        self._client = StoreClient(self.location, job_name, retry_seconds, connection=connection)
        self._client.min_bytes_per_second = MIN_BYTES_PER_SECOND
        # An attempt that has ended never changes, so it is read once.
        self._ended_attempts: dict[str, StoredAttempt] = {}

    def close(self) -> None:
        """Forget what has been read. The helper process ends by itself once no job uses it."""
        self._ended_attempts = {}

    def keys(self, folder: str, *, deep: bool = False) -> list[str]:
        """List the files in a subfolder of the job, and with `deep` those in the folders below it."""
        return wait(self._client.keys(folder, deep=deep))

    def is_empty(self) -> bool:
        """Tell with one request whether the name has no file at all."""
        return not self.keys("", deep=True)

    def read(self, *keys: str) -> dict[str, bytes]:
        """Return the content of each of the keys that exists."""
        return wait(self._client.read(keys))

    def get(self, files: Mapping[str, Path]) -> list[str]:
        """Download each key to its path, and return the keys that exist."""
        return wait(self._client.get(files))

    def holds(self, loras: Sequence[StoredLora]) -> bool:
        """Tell whether the store has all these LoRAs with their checksums. They are downloaded to find out."""
        with tempfile.TemporaryDirectory() as folder:
            paths = {lora.file: Path(folder, str(number)) for number, lora in enumerate(loras)}
            found = self.get(paths)
            return all(lora.file in found and sha256(paths[lora.file]) == lora.sha256 for lora in loras)

    def put(self, files: Files, outdated: Sequence[str] = (), *, seconds: float | None = None) -> None:
        """Upload the files, and delete the `outdated` keys. If that outlasts `seconds`, the store counts as down."""
        try:
            wait(asyncio.wait_for(self._client.put(files, outdated), seconds))
        except TimeoutError:
            raise JobError("store", f"The store {self.location} does not answer. Check that it is up.") from None

    def erase(self, keys: Sequence[str]) -> erasure.Erased:
        """Delete these files for good, with their old versions."""
        sizes = wait(self._client.inventory(common_start(keys))) if keys else {}
        return wait(erasure.erase_keys(self._client, {key: sizes[key] for key in keys if key in sizes}))

    def erase_job(self, name: str, dead_job_ids: Collection[str]) -> erasure.Erased:
        """Stop the job's workers, and delete its files for good."""
        return wait(erasure.erase_job(self._client, name, dead_job_ids))

    def links(self, keys: Sequence[str]) -> dict[str, str]:
        """Return a download link for each key, if the store has links."""
        return wait(self._client.links(keys))

    def is_unseen_hub_repo(self) -> bool:
        """Tell whether the store is a Hub repo that does not exist yet, or that the token may not see.

        The Hub answers alike in both cases, and such a repo lists as empty.
        """
        return self.location.kind == "hf" and not lookups.can_see(self.location.root)

    def check_access(self) -> list[str]:
        """Check that this computer can read what a worker writes to the store, and return any warnings.

        A Hub repo that does not exist yet is created.
        """
        warnings = []
        if self.is_unseen_hub_repo():
            warnings = wait(self._client.prepare())
        self.keys(f"{records.ATTEMPT_PREFIX}*")
        self.read(records.RESULT_KEY)
        return warnings

    def require_private(self, *, allow_public: bool | None) -> None:
        """Raise if anyone can read the store, unless the request accepts that."""
        wait(require_private(self._client, allow_public=allow_public))

    def require_visible(self) -> None:
        """Raise if the store may look empty only because the token may not see it."""
        if self.is_unseen_hub_repo():
            raise JobError(
                "store",
                f"This computer cannot access the store {self.location}. Set HF_TOKEN to a token with read "
                "access to that repo.",
            )

    def attempts(self) -> list[StoredAttempt]:
        """Return the attempts that workers have recorded under the name, oldest first. Some may be another job's."""
        keys = self.keys(f"{records.ATTEMPT_PREFIX}*")
        by_key = dict(self._ended_attempts)
        files = self.read(*(key for key in keys if key not in by_key))
        for key in files:
            attempt = records.parse_record(StoredAttempt, key, files)
            if attempt:
                by_key[key] = attempt
        self._ended_attempts = {key: attempt for key, attempt in by_key.items() if attempt.ended}
        attempts = [by_key[key] for key in keys if key in by_key]
        return sorted(attempts, key=lambda attempt: attempt.updated - attempt.seconds)

    def result(self) -> StoredResult | None:
        """Return the result of the latest attempt that ended cleanly. It may be another job's: see `own_files.py`."""
        return records.parse_record(StoredResult, records.RESULT_KEY, self.read(records.RESULT_KEY))

    def find_saves(self, own_records: OwnRecords, *, known: StoredSave | None, may_list: bool) -> JobSaves:
        """Find the saves of the job that has these records."""
        return wait(trained_job.find_saves(self._client, own_records, known=known, may_list=may_list))

    def find_job(self, name: str) -> trained_job.TrainedJob:
        """Find the job that owns the name, as a worker does."""
        return wait(trained_job.find_job(self._client, name))

    def read_settings(self, own_records: OwnRecords) -> JobSettings:
        """Read the settings of the job that has these records."""
        return wait(trained_job.read_settings(self._client, own_records))
