"""All that the console keeps while it runs, and the arguments by which a page's routes get it."""

import contextlib
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Header, Request

from lorapod.client import Client
from lorapod.console.access import TAB_HEADER
from lorapod.console.caption_writer import CaptionWriter
from lorapod.console.console_setup import ConsoleSetup
from lorapod.console.dataset import ConsoleDataset
from lorapod.console.dataset.trained_parts import TrainedParts
from lorapod.console.drafts import Drafts
from lorapod.console.gpu_catalog import GpuCatalog
from lorapod.console.history_refresh import HistoryRefresh
from lorapod.console.job_commands import ResumeLimits
from lorapod.console.job_starter import JobStarter
from lorapod.console.job_watchers import JobWatchers
from lorapod.console.shown_offers import ShownOffers
from lorapod.console.tries import Tries
from lorapod.core.errors import JobError


class ConsoleState:
    """The dataset and the jobs, which all browser tabs share, and each tab's own settings."""

    def __init__(self, folder: Path, home_note: str = "") -> None:
        self.folder = folder
        self.home_note = home_note  # a sentence on where the files are kept
        self.output = folder / "output"
        self.output.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        self.setup = ConsoleSetup()
        self.starter = JobStarter()
        self.dataset = ConsoleDataset(folder / "dataset")
        self.trained_parts = TrainedParts(self.dataset.files)
        self.captions = CaptionWriter(self.dataset, self.client)
        self.drafts = Drafts(folder / "desk.json")
        self.gpu_catalog = GpuCatalog(self.client)
        self.watchers = JobWatchers(self.output, self.client)
        self.history = HistoryRefresh(self.watchers, self.client)
        self.tries = Tries(folder, self.client)
        self.resume_offers = ShownOffers[ResumeLimits]()

    def client(self) -> Client:
        """Make a new client, so that it sees keys that were entered since the console started."""
        return Client()

    def start(self) -> None:
        """Begin the work that goes on whether or not a browser is open."""
        self.watchers.watch_unfinished_jobs()
        self.tries.start()
        self.remove_unused_snapshots()

    def remove_unused_snapshots(self) -> None:
        with contextlib.suppress(JobError, OSError):  # While a job's request cannot be read, all of them are kept.
            self.dataset.remove_unused_snapshots(self.client().jobs())

    def close(self) -> None:
        """End that work. The jobs keep running."""
        self.watchers.close()
        self.tries.close()
        self.trained_parts.close()
        self.captions.close()


def _state_of(request: Request) -> ConsoleState:
    return request.app.state.console


State = Annotated[ConsoleState, Depends(_state_of)]
TabId = Annotated[str, Header(alias=TAB_HEADER, pattern=r"^[\w-]{1,64}$")]  # the browser tab that sent the request
