"""The messages between the trainer and a tracker's process. Pickles go in, and JSON lines come out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import BaseModel

from lorapod.formats import events

TrackerName = Literal["wandb", "tensorboard"]  # also the name of its library and of its extra
TrackedEvent = events.Step | events.Evaluated | events.Sample | events.Scored


@dataclass(frozen=True, kw_only=True)
class TrackerTask:
    """The first message to the process. The trainer's events follow it."""

    tracker: TrackerName
    run_id: str
    start_step: int
    folder: str | None  # for files that are to be kept
    project: str = ""
    name: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class EndOfRun:
    """The last message to the process."""

    failed: bool


class TrackerReply(BaseModel):
    """A message from the process: where its run is, that it got a signal, or why it has stopped."""

    kind: Literal["location", "signal", "missing", "failure"]
    text: str = ""


class Tracker(Protocol):
    """One run in a tracking library."""

    location: str  # a link or a folder

    def add_numbers(self, step: int, numbers: Mapping[str, float]) -> None: ...

    def add_text(self, step: int, key: str, text: str) -> None: ...

    def add_preview(self, step: int, key: str, path: Path, prompt: str) -> None: ...

    def finish(self, *, failed: bool) -> None: ...
