"""The report's previews: a row for each prompt, and a column for each step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from PIL import Image

from lorapod.config.samples import previews_of
from lorapod.data.images import read_control
from lorapod.formats.output_folder import preview_slot
from lorapod.formats.records import LONGEST_PROMPT
from lorapod.report.summary import TrainingSummary
from lorapod.report.thumbnails import Thumbnail, preview_frames

MOST_ROWS, MOST_COLUMNS = 10, 9
_SIDE, _INPUT_SIDE = 512, 160
_T = TypeVar("_T")


@dataclass(frozen=True)
class Row:
    prompt: str
    inputs: list[Thumbnail]  # what an edit model was given
    cells: dict[int, Thumbnail]  # by step


@dataclass(frozen=True)
class Grid:
    steps: list[int]
    rows: list[Row]
    left_out: int

    @property
    def thumbnails(self) -> list[Thumbnail]:
        """The before and the after come first."""
        steps = dict.fromkeys([*self.steps[:1], *reversed(self.steps)])
        cells = [row.cells[step] for step in steps for row in self.rows if step in row.cells]
        return [*cells, *(picture for row in self.rows for picture in row.inputs)]


def grid_of(trained: TrainingSummary, folder: Path) -> Grid:
    """A prompt that changed between attempts starts a new row."""
    rounds = sorted({preview.step for preview in trained.previews})
    nearest = {preview.step for preview in trained.gallery}
    steps = spread(rounds, MOST_COLUMNS)
    if not nearest.issubset(steps):
        steps = sorted({*spread(rounds, MOST_COLUMNS - 1), *nearest})
    asked = enumerate(previews_of(trained.model, trained.process))
    controls = {(index, preview.prompt[:LONGEST_PROMPT]): preview.controls for index, preview in asked}
    rows: dict[tuple[int, str], Row] = {}
    for preview in sorted(trained.previews, key=lambda preview: preview_slot(preview.file) or (0, 0)):
        if preview.step in steps:
            _, index = preview_slot(preview.file) or (0, 0)
            key = (index, preview.prompt[:LONGEST_PROMPT])  # as much as a store keeps of it
            inputs = [Thumbnail(functools.partial(_input, path), _INPUT_SIDE) for path in controls.get(key, ())]
            row = rows.setdefault(key, Row(trained.text(preview.prompt), inputs, {}))
            row.cells[preview.step] = Thumbnail(functools.partial(preview_frames, folder / preview.file), _SIDE)
    shown = list(rows.values())[:MOST_ROWS]
    return Grid(steps, shown, len(trained.previews) - sum(len(row.cells) for row in shown))


def spread(values: Sequence[_T], most: int) -> list[_T]:
    """From the first to the last, evenly."""
    if len(values) <= most:
        return list(values)
    return [values[round(n * (len(values) - 1) / max(1, most - 1))] for n in range(most)]


def _input(path: Path) -> list[Image.Image]:
    return [read_control(path)]
