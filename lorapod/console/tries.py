"""The `generate` requests that the console makes with a job. They are followed whether or not a browser is open."""

import contextlib
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.client import Client, Job, Offer, Status
from lorapod.client.generation_history import tries_folder
from lorapod.console.render import error_message
from lorapod.console.shown_offers import ShownOffers
from lorapod.core.errors import JobError
from lorapod.formats.records import RESULT_KEY

_RETRY_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class Try:
    """One request, and its pictures."""

    name: str
    created: float
    status: Status | None = None  # None once its record has been removed for its age
    result: dict[str, Any] | None = None  # None until pictures have been downloaded
    is_active: bool = False  # whether it is running, or its pictures are being downloaded
    trouble: str | None = None


class Tries:
    def __init__(self, console_folder: Path, make_client: Callable[[], Client]) -> None:
        self.offers: ShownOffers[Offer] = ShownOffers()
        self._console_folder = console_folder
        self._make_client = make_client
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._trouble_of_active: dict[str, str | None] = {}  # by the request's name

    def folder_of(self, job_id: str) -> Path:
        return tries_folder(self._console_folder, job_id)

    def submit(self, offer: Offer) -> None:
        """Start a request. A remote one is billed from here on."""
        try:
            self._make_client().submit(offer).close()
        finally:  # A request whose start has raised may be running all the same.
            for request in self._requests(offer.out):
                if request.name == offer.name:
                    self._follow(request)

    def cancel(self, job_id: str, name: str) -> None:
        for request in self._requests(self.folder_of(job_id)):
            if request.name == name:
                with contextlib.closing(request):
                    request.cancel()

    def of(self, job_id: str) -> list[Try]:
        """Return a job's tries, newest first. Neither RunPod nor a store is asked."""
        folder = self.folder_of(job_id)
        with self._lock:
            active = dict(self._trouble_of_active)
        tries = {}
        for file in folder.glob(f"*/{RESULT_KEY}"):
            with contextlib.suppress(OSError, ValueError):
                name = file.parent.name
                tries[name] = Try(name=name, created=file.stat().st_mtime, result=json.loads(file.read_bytes()))
        for request in self._requests(folder):
            status = request.status
            tries[request.name] = Try(
                name=request.name,
                created=status.created,
                status=status,
                result=tries[request.name].result if request.name in tries else None,
                is_active=request.name in active or not status.has_ended,
                trouble=active.get(request.name),
            )
        return sorted(tries.values(), key=lambda each: each.created, reverse=True)

    def start(self) -> None:
        """Follow the requests whose pictures an earlier run of the console has not downloaded."""
        for request in self._make_client().jobs("generate"):
            folder = request.folder
            if folder.parent == self.folder_of(folder.parent.name) and not (folder / RESULT_KEY).exists():
                self._follow(request)

    def close(self) -> None:
        self._closing.set()

    def _requests(self, folder: Path) -> list[Job]:
        return [request for request in self._make_client().jobs("generate") if request.folder.parent == folder]

    def _follow(self, request: Job) -> None:
        with self._lock:
            if request.name in self._trouble_of_active:
                return
            self._trouble_of_active[request.name] = None
        threading.Thread(target=self._follow_to_its_end, args=(request,), daemon=True).start()

    def _follow_to_its_end(self, request: Job) -> None:
        with contextlib.closing(request):
            while _has_record(request):
                try:
                    status = request.advance()
                    if status.has_ended:
                        request.fetch()
                        break
                    trouble = status.trouble
                    pause = request.poll_seconds
                except Exception as error:
                    trouble = error_message(error)
                    pause = _RETRY_SECONDS
                with self._lock:
                    self._trouble_of_active[request.name] = trouble
                if self._closing.wait(pause):
                    break
        with self._lock:
            del self._trouble_of_active[request.name]


def _has_record(request: Job) -> bool:
    """Tell whether a request still exists. It is deleted with its training job."""
    try:
        return request.status is not None
    except JobError:
        return False
