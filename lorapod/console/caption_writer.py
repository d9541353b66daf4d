"""Writing the dataset's missing captions before training, so that the user can read and correct them."""

import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lorapod.client import Client
from lorapod.client.captioning.run import CaptionOffer
from lorapod.client.sync import interrupted_by
from lorapod.console.dataset import ConsoleDataset
from lorapod.console.render import error_message
from lorapod.console.shown_offers import ShownOffers
from lorapod.core.errors import JobError
from lorapod.core.file_names import path_below
from lorapod.core.results import Result
from lorapod.core.units import format_count
from lorapod.data.walk import stem_of
from lorapod.data.windows import window_of

_CLOSE_SECONDS = 10  # time to cancel a paid request


@dataclass(frozen=True)
class CaptionOrder:
    """A request for a snapshot of the dataset, with the items' ids by the names in each of its datasets."""

    request: dict[str, Any]
    item_ids: list[dict[str, str]]
    endpoint: str | None


@dataclass(frozen=True)
class CaptionProgress:
    phase: str | None = None  # None while no request is running
    outcome: str = ""  # a sentence on how the latest request ended
    has_failed: bool = False


class _QuotedError(Exception):
    """Ends a request at its quote."""

    def __init__(self, offer: CaptionOffer) -> None:
        self.offer = offer


class CaptionWriter:
    """One request at a time. It runs in a thread, so its captions arrive whether or not the page is open."""

    def __init__(self, dataset: ConsoleDataset, make_client: Callable[[], Client]) -> None:
        self.offers = ShownOffers[CaptionOffer]()
        self.progress = CaptionProgress()
        self._dataset = dataset
        self._make_client = make_client
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._interrupt = threading.Event()

    def quote(self, order: CaptionOrder) -> CaptionOffer | None:
        """Check and quote a request. Nothing is sent. Return None if every item has a caption."""

        def stop(offer: CaptionOffer) -> None:
            raise _QuotedError(offer)

        with tempfile.TemporaryDirectory() as out, self._make_client() as client:
            try:
                client.caption(order.request, endpoint=order.endpoint, out=out, confirm=stop)
            except _QuotedError as quoted:
                return replace(quoted.offer, warnings=[text for text in quoted.offer.warnings if out not in text])
        return None

    def start(self, order: CaptionOrder, quoted: CaptionOffer) -> None:
        """Send a request, unless one is running. On an endpoint, it is billed from here on."""
        with self._lock:
            if self.progress.phase is None:
                self.progress = CaptionProgress("dataset")
                self._interrupt = threading.Event()
                self._thread = threading.Thread(target=self._run, args=(order, quoted), daemon=True)
                self._thread.start()

    def cancel(self) -> None:
        self._interrupt.set()

    def dismiss(self) -> None:
        """Forget how the latest request ended."""
        with self._lock:
            self.progress = CaptionProgress(self.progress.phase)

    def close(self) -> None:
        self.cancel()
        if self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def _run(self, order: CaptionOrder, quoted: CaptionOffer) -> None:
        try:
            with interrupted_by(self._interrupt):
                ending = CaptionProgress(outcome=self._write(order, quoted))
        except KeyboardInterrupt:
            ending = CaptionProgress(outcome="The request for captions was cancelled.")
        except Exception as error:
            ending = CaptionProgress(outcome=error_message(error), has_failed=True)
        with self._lock:
            self.progress = ending

    def _write(self, order: CaptionOrder, quoted: CaptionOffer) -> str:
        def require_as_quoted(offer: CaptionOffer) -> None:
            if offer.quote != quoted.quote:
                raise JobError("conflict", "Nothing was sent, because the price has changed. Get a new quote.")

        def show(phase: str) -> None:
            self.progress = CaptionProgress(phase)

        with tempfile.TemporaryDirectory() as out, self._make_client() as client:
            result = client.caption(
                order.request, endpoint=order.endpoint, out=out, confirm=require_as_quoted, on_phase=show
            )
        count = self._keep_captions(order, result)
        rest = "" if result["finished"] else " The request was stopped before its end. Ask again for the rest."
        return f"Wrote {format_count(count, 'caption')}. Read and correct them before you train.{rest}"

    def _keep_captions(self, order: CaptionOrder, result: Result) -> int:
        """Give each caption to its item, unless the user has removed or captioned that item meanwhile."""
        ids_by_file = {
            path_below(Path(folder), f"{stem_of(name)}.txt"): item_id
            for folder, item_ids in zip(result["folders"], order.item_ids, strict=False)
            for name, item_id in item_ids.items()
        }
        count = 0
        for name, caption in result["captions"].items():
            file = Path(name)
            stem, window = (file.stem, "") if file in ids_by_file else window_of(file.stem)
            item_id = ids_by_file.get(file.with_name(f"{stem}.txt"))
            before = next((item for item in self._dataset.record.items if item.id == item_id), None)
            if before:
                count += self._dataset.set_caption(before.id, caption, window=window, only_if_empty=True) != before
        return count
