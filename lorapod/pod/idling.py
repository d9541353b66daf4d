"""Telling a pod that does nothing from one that is busy with something that reports no steps."""

import time
from typing import Any

from lorapod.files import size_of
from lorapod.settings import Settings
from lorapod.weights.places import download_roots


class Idleness:
    """A new phase or step counts as work, and so do files that grow, as in a download or in encoding."""

    def __init__(self, settings: Settings, seconds: float) -> None:
        self._folders, self._seconds = [settings.state / "scratch", *download_roots(settings)], seconds
        self._mark: object = None
        self._size: int | None = None
        self._since = self._weighed = time.monotonic()

    def is_too_long(self, progress: dict[str, Any] | None) -> bool:
        now = time.monotonic()
        if (mark := progress and (progress["phase"], progress["step"])) != self._mark:
            self._mark, self._size, self._since, self._weighed = mark, None, now, now
        elif now - self._weighed > self._seconds / 10:  # seldom, as it reads every folder
            size, self._weighed = sum(map(size_of, self._folders)), now
            self._since, self._size = self._since if self._size in (None, size) else now, size
        return now - self._since > self._seconds
