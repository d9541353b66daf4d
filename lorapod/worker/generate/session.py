"""The live resources of one `generate` request."""

import contextlib
import functools
import uuid
from dataclasses import dataclass
from pathlib import Path

from lorapod.core.settings import Settings
from lorapod.formats.generated_folder import GeneratedFolder
from lorapod.run_state import scratch
from lorapod.stores.client import StoreClient
from lorapod.worker.context import Context
from lorapod.worker.generate.place import Place
from lorapod.worker.generate.progress import GenerateProgress
from lorapod.worker.kept_store import KeptStore


@dataclass(frozen=True, kw_only=True)
class GenerateSession:
    context: Context  # its `stop` is the deadline's, so it is also set when time runs short
    place: Place
    folder: GeneratedFolder
    kept_store: KeptStore
    progress: GenerateProgress
    cleanup: contextlib.ExitStack  # for what a stage opens that must last until the request ends

    @property
    def settings(self) -> Settings:
        return self.context.settings

    def store(self, name: str) -> StoreClient:
        """Return a client for one folder at the top of the store."""
        return self.kept_store.client(name, self.context.redactor, own_disk=not self.place.has_store)

    @functools.cached_property
    def scratch_folder(self) -> Path:
        """A folder that is deleted when the request ends. Most requests need none."""
        claim = scratch.job_folder(self.settings, f"generate-{uuid.uuid4().hex}", [], keep=False)
        return self.cleanup.enter_context(claim)
