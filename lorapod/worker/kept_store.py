"""A store that stays open between `generate` requests, because starting its helper process takes up to a second."""

import asyncio
import contextlib
import os
import shutil
import time
import uuid
from pathlib import Path

from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.formats.records import RESUME_FOLDER, SavedLora
from lorapod.hub.environment import configure_hub
from lorapod.run_state import scratch
from lorapod.run_state.trained_job import fetch_lora
from lorapod.stores.base import StoreLocation
from lorapod.stores.client import StoreClient
from lorapod.stores.connection import StoreConnection
from lorapod.stores.privacy import require_private

CACHE_BYTES = 2 * 10**9  # of the LoRAs that earlier requests have used
RECHECK_SECONDS = 300  # how long a store counts as private and writable after a check


class KeptStore:
    """One store with one account's keys: its helper processes, its passed checks, and LoRAs that were read from it.

    All three are dropped together, so a caller with another store or other keys reaches none of them.
    """

    def __init__(self, settings: Settings, location: StoreLocation) -> None:
        self._settings = settings
        self._location = location
        self._environment = _environment()
        self._connection = StoreConnection(location, "")
        self._checked_at: dict[tuple[str, bool], float] = {}
        self._loras: dict[tuple[str, str, str | None], Path] = {}  # the least recently used is first
        self._cache_folder: Path | None = None
        self._resources = contextlib.ExitStack()
        self._lifetime = asyncio.create_task(self._close_when_cancelled())

    def serves(self, location: StoreLocation) -> bool:
        return not self._lifetime.done() and (location, _environment()) == (self._location, self._environment)

    def client(self, name: str, redactor: Redactor, *, own_disk: bool) -> StoreClient:
        """Return a client for one folder of the store. It must not be closed, as it shares the helper processes."""
        # Until it has been written to, a store that does not answer is more likely wrong than down.
        retry_seconds = self._settings.retry_seconds / 4
        connection = self._connection.for_job(name)
        return StoreClient(self._location, name, retry_seconds, redactor, own_disk=own_disk, connection=connection)

    async def require_usable(self, store: StoreClient, *, allow_public: bool) -> None:
        """Raise if anyone can read a folder of a bucket or a repo, or if it cannot be written."""
        now = time.monotonic()
        self._checked_at = {key: when for key, when in self._checked_at.items() if now - when < RECHECK_SECONDS}
        if (store.job_url, allow_public) in self._checked_at:
            return
        await require_private(
            store, allow_public=allow_public, risk="the generated images and their prompts would be in it"
        )
        await store.prepare()
        if self._location.kind == "s3":  # the Hub's `prepare` has tested the right to write
            probe = f"{RESUME_FOLDER}/probe-{uuid.uuid4().hex}"
            await store.put({probe: b""}, [probe])
        self._checked_at[store.job_url, allow_public] = now

    async def fetch_lora(self, store: StoreClient, lora: SavedLora) -> Path:
        """Return a verified copy of a job's LoRA, which is downloaded unless an earlier request has done that."""
        key = (store.job_url, lora.key, lora.sha256 or uuid.uuid4().hex)  # without a checksum, it may have changed
        path = self._loras.pop(key, None)
        if path is None or not path.is_file():
            folder = self._new_cache_folder()
            try:
                path = await fetch_lora(store, lora, folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        self._loras[key] = path
        return path

    def trim_cache(self, max_bytes: int | None = None) -> None:
        """Delete the LoRAs that do not fit the cache. Call this when no request uses them."""
        total_bytes = 0
        for key, path in reversed(list(self._loras.items())):
            with contextlib.suppress(OSError):
                total_bytes += path.stat().st_size
            if total_bytes > (CACHE_BYTES if max_bytes is None else max_bytes):
                shutil.rmtree(path.parent, ignore_errors=True)
                del self._loras[key]

    async def close(self) -> None:
        if not self._lifetime.done():
            self._lifetime.cancel()
            await asyncio.wait([self._lifetime])

    def _new_cache_folder(self) -> Path:
        if self._cache_folder is None:
            claim = scratch.job_folder(self._settings, f"loras-{uuid.uuid4().hex}", [], keep=False)
            self._cache_folder = self._resources.enter_context(claim)
        return self._cache_folder / uuid.uuid4().hex

    async def _close_when_cancelled(self) -> None:
        """Wait for `close`, or for the end of the event loop, to which the helper processes belong."""
        try:
            await asyncio.Event().wait()
        finally:
            self._resources.close()
            await self._connection.close()


def _environment() -> dict[str, str]:
    """Return the variables that a helper process would start with. They hold the worker's own keys."""
    configure_hub()
    return dict(os.environ)
