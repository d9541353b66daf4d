"""The report's previews: a row for each prompt, and a column for each step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from PIL import Image

from lorapod.config.samples import previews_of
from lorapod.data.default_samples import DRIFT_PROMPT
from lorapod.data.media import start_picture
from lorapod.data.media.images import read_small_control
from lorapod.formats.records import MAX_PROMPT_LENGTH, SavedLora
from lorapod.report.summary import LoraFile, TrainingSummary, step_and_prompt_index
from lorapod.report.thumbnails import Thumbnail, preview_frames

MAX_ROWS = 10
MAX_COLUMNS = 9
_SIDE = 512
_INPUT_SIDE = 160
_T = TypeVar("_T")


@dataclass(frozen=True)
class Row:
    prompt: str
    inputs: list[Thumbnail]  # what an edit model was given
    cells: dict[int, Thumbnail]  # by step

    @property
    def is_drift_preview(self) -> bool:
        return self.prompt == DRIFT_PROMPT


@dataclass(frozen=True)
class ColumnFiles:
    """The LoRAs that a column's previews were generated with."""

    links: dict[str, str]  # each file's name, by the text of its link
    needs_pull: bool  # whether a plain download of the job leaves them out


@dataclass(frozen=True)
class Grid:
    steps: list[int]
    files: dict[int, ColumnFiles]  # by step, if the store has them
    rows: list[Row]
    left_out: int

    @property
    def thumbnails(self) -> list[Thumbnail]:
        """All pictures, most important first: the first step's, then the others' from the last step backwards."""
        steps = dict.fromkeys([*self.steps[:1], *reversed(self.steps)])
        cells = [row.cells[step] for step in steps for row in self.rows if step in row.cells]
        return [*cells, *(picture for row in self.rows for picture in row.inputs)]


def grid_of(trained: TrainingSummary, folder: Path) -> Grid:
    """Lay out a job's previews. A prompt that changed between attempts starts a new row."""
    steps = _steps_to_show(trained)
    # Rows are keyed by the prompt's position, and by as much of its text as a store keeps.
    controls = {
        (index, request.prompt[:MAX_PROMPT_LENGTH]): request.controls
        for index, request in enumerate(previews_of(trained.model, trained.process))
    }
    rows: dict[tuple[int, str], Row] = {}
    for preview in sorted(trained.previews, key=step_and_prompt_index):
        if preview.step not in steps:
            continue
        _, index = step_and_prompt_index(preview)
        key = (index, preview.prompt[:MAX_PROMPT_LENGTH])
        if key not in rows:
            inputs = [Thumbnail(functools.partial(_input, path), _INPUT_SIDE) for path in controls.get(key, ())]
            rows[key] = Row(trained.text(preview.prompt), inputs, {})
        rows[key].cells[preview.step] = Thumbnail(functools.partial(preview_frames, folder / preview.file), _SIDE)
    shown = list(rows.values())[:MAX_ROWS]
    left_out = len(trained.previews) - sum(len(row.cells) for row in shown)
    return Grid(steps, _files_by_step(trained, steps), shown, left_out)


def _files_by_step(trained: TrainingSummary, steps: list[int]) -> dict[int, ColumnFiles]:
    by_step: dict[int, Sequence[LoraFile | SavedLora]] = {save.step: save.loras for save in trained.saves}
    if trained.best_loras:  # Two experts may be best at different steps, and are then previewed together.
        by_step.setdefault(max(lora.step or 0 for lora in trained.best_loras), trained.best_loras)
    downloaded = {lora.file for lora in trained.loras + trained.last_loras}
    files = {}
    for step in by_step.keys() & set(steps):
        links = {f"{lora.expert or ''} LoRA".replace("_", "-").strip(): lora.file for lora in by_step[step]}
        files[step] = ColumnFiles(links, needs_pull=not downloaded.issuperset(links.values()))
    return files


def _steps_to_show(trained: TrainingSummary) -> list[int]:
    """Spread the columns over the run, and always include the rounds of the final and the recommended LoRA."""
    rounds = sorted({preview.step for preview in trained.previews})
    needed = {preview.step for preview in trained.gallery}
    needed.update(step for step in rounds if step == trained.recommendation.step)
    steps = spread(rounds, MAX_COLUMNS)
    if needed.issubset(steps):
        return steps
    others = needed - {rounds[-1]}
    return sorted({*spread(rounds, MAX_COLUMNS - len(others)), *others})


def spread(values: Sequence[_T], limit: int) -> list[_T]:
    """Take up to `limit` values, evenly spaced from the first to the last."""
    if len(values) <= limit:
        return list(values)
    return [values[round(n * (len(values) - 1) / max(1, limit - 1))] for n in range(limit)]


def _input(path: Path) -> list[Image.Image]:
    if start_picture.is_clip(path):
        return [start_picture.read_first_frame(path)]
    return [read_small_control(path, _INPUT_SIDE)]
