"""Each browser tab's draft, and the page that was open last. They are kept in desk.json."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import Field, model_validator

from lorapod.console.draft import Draft
from lorapod.console.form import SettingsForm
from lorapod.core.files import atomic_write
from lorapod.formats import records
from lorapod.hardware import nvml
from lorapod.hardware.device import can_train_here

MAX_DRAFTS = 30


class SavedDrafts(records.VersionedRecord):
    """The content of desk.json."""

    format: int = 2  # format 1 has one form, and the open tab and job
    by_tab: dict[str, Draft] = Field(default={})  # the one that was used last is at the end
    last_edited: Draft | None = None
    last_page: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, values: Any) -> Any:
        """Convert format 1. Its `link` is read by the dataset."""
        if values.get("format") != 1:
            return values
        tab = values.get("tab")
        page = f"/{tab}" if tab in ("settings", "start", "history") else "/data"
        if tab == "job" and values.get("job"):
            page = f"/jobs/{quote(values['job'], safe='')}"
        return {"last_edited": {"form": values.get("form", {})}, "last_page": page}


class Drafts:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._lock = threading.RLock()
        content = {str(file): file.read_bytes()} if file.exists() else {}
        self._saved = records.parse_record(SavedDrafts, str(file), content) or SavedDrafts()
        self._stored = self._without_secrets()  # what the file holds; each draft is masked once, when it changes

    @property
    def last_page(self) -> str | None:
        """The address of the page that was open last, or None on a first visit."""
        return self._saved.last_page

    @property
    def last_kind(self) -> str | None:
        """What the draft that was edited last teaches."""
        return self._saved.last_edited.kind if self._saved.last_edited else None

    def remember_page(self, address: str) -> None:
        with self._lock:
            if address != self._saved.last_page:
                self._saved.last_page = address
                self._stored.last_page = address
                self._write()

    def of(self, tab: str) -> Draft:
        """Return a copy of the tab's draft. A new tab starts from the one that was edited last."""
        with self._lock:
            if tab not in self._saved.by_tab:
                self._keep(tab, self._saved.last_edited or self._first_draft)
                self._write()
            draft = self._saved.by_tab.pop(tab)
            self._saved.by_tab[tab] = draft
            return draft.model_copy(deep=True)

    @contextlib.contextmanager
    def editing(self, tab: str) -> Iterator[Draft]:
        """Yield the tab's draft to be changed, and save it unless the block raises."""
        with self._lock:
            draft = self.of(tab)
            yield draft
            self._save(tab, draft)

    def replace(self, tab: str, draft: Draft) -> None:
        with self._lock:
            self._save(tab, draft)

    @functools.cached_property
    def _first_draft(self) -> Draft:
        return Draft(form=SettingsForm(where="local" if can_train_here() and nvml.read_gpu() else "pod"))

    def _save(self, tab: str, draft: Draft) -> None:
        self._keep(tab, draft)
        self._saved.last_edited = self._saved.by_tab[tab]
        self._stored.last_edited = self._stored.by_tab[tab]
        self._write()

    def _keep(self, tab: str, draft: Draft) -> None:
        """Give a tab this draft, and forget the tabs that have been unused for longest."""
        self._saved.by_tab.pop(tab, None)
        self._saved.by_tab[tab] = draft.model_copy(deep=True)
        self._stored.by_tab[tab] = draft.without_secrets()
        kept = list(self._saved.by_tab)[-MAX_DRAFTS:]
        for record in (self._saved, self._stored):
            record.by_tab = {name: record.by_tab[name] for name in kept}

    def _without_secrets(self) -> SavedDrafts:
        last_edited = self._saved.last_edited
        return SavedDrafts(
            by_tab={tab: draft.without_secrets() for tab, draft in self._saved.by_tab.items()},
            last_edited=last_edited.without_secrets() if last_edited else None,
            last_page=self._saved.last_page,
        )

    def _write(self) -> None:
        atomic_write(self._file, self._stored.dump())
