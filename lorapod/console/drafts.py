"""The settings of the next job. Each browser tab has a draft of its own."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from lorapod.console.form import SettingsForm
from lorapod.models import MODELS, Model


class Draft(BaseModel):
    form: SettingsForm = SettingsForm()
    kind: str = "image"  # what the user wants to teach: "image", "video" or "edit"

    @property
    def model(self) -> Model:
        return MODELS[self.form.model]


class Drafts:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._lock = threading.RLock()
        self._by_tab: dict[str, Draft] = {}

    def of(self, tab: str) -> Draft:
        """Return a copy of the tab's draft."""
        with self._lock:
            return self._by_tab.setdefault(tab, Draft()).model_copy(deep=True)

    @contextlib.contextmanager
    def editing(self, tab: str) -> Iterator[Draft]:
        """Yield the tab's draft to be changed."""
        with self._lock:
            draft = self.of(tab)
            yield draft
            self._by_tab[tab] = draft
