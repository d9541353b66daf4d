"""Putting the newest previews that are in the store into a job's progress."""

import contextlib

from lorapod.core.errors import JobError
from lorapod.formats.records import MAX_PROMPT_LENGTH, StoredPreview
from lorapod.worker.train.session import Session

_MAX_PREVIEWS = 10  # Progress is sent every second, and on a pod as one line of its log.


class PreviewLinks:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._shown: list[StoredPreview] = []

    async def update(self) -> None:
        """Report the newest round of stored previews, if it has changed. Without links, it is still reported."""
        session = self._session
        stored = [preview for _, preview in sorted(session.uploader.stored_previews.items())]
        newest_step = max((preview.step for preview in stored), default=0)
        newest = [preview for preview in stored if preview.step == newest_step][:_MAX_PREVIEWS]
        if newest == self._shown:
            return
        links: dict[str, str] = {}
        with contextlib.suppress(JobError):
            links = await session.lease.store.links([preview.file for preview in newest])
        self._shown = newest
        session.progress.previews = [
            session.with_location(preview.model_dump() | {"prompt": preview.prompt[:MAX_PROMPT_LENGTH]}, links)
            for preview in newest
        ]
        session.progress.report()
