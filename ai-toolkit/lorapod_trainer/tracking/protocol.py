"""What the trainer and a tracker's process say to each other: pickles go in, and JSON lines come out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import BaseModel

from lorapod.formats import events

Name = Literal["wandb", "tensorboard"]  # also of its library and its extra
Point = events.Step | events.Evaluated | events.Sample


@dataclass(frozen=True, kw_only=True)
class TrackerTask:
    """The first message. Points follow it."""

    tracker: Name
    run_id: str
    start_step: int
    folder: str | None  # for files that are to be kept
    project: str = ""
    name: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class End:
    """The last message."""

    failed: bool


class Reply(BaseModel):
    kind: Literal["place", "signal", "missing", "failure"]
    text: str = ""


class Tracker(Protocol):
    place: str  # a link or a folder

    def __init__(self, order: TrackerTask, fail: Callable[[Exception], None]) -> None:
        """`fail` is for what goes wrong between calls."""

    def add_numbers(self, step: int, numbers: Mapping[str, float]) -> None: ...

    def add_preview(self, step: int, key: str, path: Path, prompt: str) -> None: ...

    def finish(self, *, failed: bool) -> None: ...
