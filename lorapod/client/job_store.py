"""A job's store, as its client sees it."""

import asyncio
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lorapod.client.store_access import StoreAccess
from lorapod.client.sync import background_loop, wait
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.formats import records
from lorapod.formats.records import RESUME, Attempt
from lorapod.hub import lookups
from lorapod.stores.base import Files
from lorapod.stores.client import StoreClient

_HOME_BYTES_PER_SECOND = 20e3  # a transfer that is slower counts as hung


class JobStore:
    def __init__(self, access: StoreAccess, name: str, patience: float) -> None:
        self.place = replace(access.place(), is_seen_from_client=True)
        self._remote = remote = StoreClient(self.place, name, patience)
        remote.slowest = _HOME_BYTES_PER_SECOND
        self._ended: dict[str, Attempt] = {}
        self.close = weakref.finalize(self, lambda: asyncio.run_coroutine_threadsafe(remote.close(), background_loop()))

    def keys(self, folder: str, *, deep: bool = False) -> list[str]:
        return wait(self._remote.keys(folder, deep=deep))

    def read(self, *keys: str) -> dict[str, bytes]:
        return wait(self._remote.read(keys))

    def get(self, files: Mapping[str, Path]) -> list[str]:
        return wait(self._remote.get(files))

    def put(self, files: Files) -> None:
        wait(self._remote.put(files))

    def links(self, keys: Sequence[str]) -> dict[str, str]:
        return wait(self._remote.links(keys))

    def prove(self) -> list[str]:
        """That what a worker writes there can be read from here. Returns warnings."""
        warnings = []
        # The Hub lists a repo that a token may not see as it does one that is yet to be made.
        if self.place.kind == "hf" and not lookups.can_see(self.place.root):
            warnings = wait(self._remote.prepare())
        self.keys("")
        self.read(records.RESULT)
        return warnings

    def require_visible(self) -> None:
        if self.place.kind == "hf" and not lookups.can_see(self.place.root):
            raise JobError("store", f"{self.place} cannot be seen from here: set HF_TOKEN to a token that may read it.")

    def attempts(self) -> list[Attempt]:
        """Oldest first."""
        keys = [key for key in self.keys(RESUME) if key.startswith(records.ATTEMPT)]
        files = self.read(*(key for key in keys if key not in self._ended))
        found = self._ended | {key: each for key in files if (each := records.parse(Attempt, key, files))}
        self._ended = {key: each for key, each in found.items() if each.ended}
        return sorted((found[key] for key in keys if key in found), key=lambda each: each.updated - each.seconds)

    def result(self) -> Result | None:
        """Of the latest attempt that ended in order."""
        stored = records.parse(records.StoredResult, records.RESULT, self.read(records.RESULT))
        if stored is None:
            return None
        return stored.model_dump(exclude={"format", "fingerprint", "sources"}, exclude_unset=True)
