"""Losses and scores for an SVG. Positions are percentages, so a chart fits any width with its text at one size."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lorapod.formats.metrics import Curve
from lorapod.formats.scores import COPY
from lorapod.report.summary import LoraFile

MAX_POINTS = 100
_TITLES_AND_NOTES = {
    "validation_loss": ("Validation loss", "Measured with fixed noise on items that are kept out of training."),
    "probe_loss": ("Probe loss", "Measured with fixed noise on a few training items."),
    "loss": ("Training loss", "Each step uses a random noise level, so this curve says little about progress."),
}
_SCORE_NOTES = {
    "likeness": "How much the previews look like your subject. Higher is better. Compare it only within this job.",
    "copying": f"How alike a preview and its nearest training image are. From {COPY}, it is nearly a copy.",
    "drift": "How much the LoRA changes previews that do not ask for your subject. Lower is better.",
}
Point = tuple[float, float]  # from the left, and from the top
Label = tuple[float, str]


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    note: str
    points: list[Point]
    x_labels: list[Label]
    y_labels: list[Label]
    best_steps: dict[int, float]  # the step of a best checkpoint -> its position from the left
    best_label: str = "Best"


def charts_of(curves: Mapping[str, Curve], loras: Sequence[LoraFile], steps: int, *, marks_best: bool) -> list[Chart]:
    """Make one chart for each curve, as their levels differ by more than they move.

    Experts' own curves replace their mean. With `marks_best`, the steps of `loras` are marked as the best checkpoints.
    """
    charts = []
    for kind, (title, note) in _TITLES_AND_NOTES.items():
        experts = [lora.expert for lora in loras if f"{kind}_{lora.expert}" in curves]
        for expert in experts or [None]:
            curve = _points_up_to(steps, curves.get(f"{kind}_{expert}" if expert else kind, []))
            if not curve:
                continue
            best_steps = {lora.step for lora in loras if marks_best and lora.step and lora.expert == expert}
            name = f"{title}, {expert.replace('_', ' ')}" if expert else title
            charts.append(_chart(name, note, curve, best_steps, steps))
    return charts


def score_charts(curves: Mapping[str, Curve], steps: int, recommended_step: int | None) -> list[Chart]:
    """Make a chart for each score that the job has. Each runs from 0 to 1, since a closer view shows only noise."""
    marked = {recommended_step} if recommended_step else set()
    charts = []
    for name, note in _SCORE_NOTES.items():
        curve = _points_up_to(steps, curves.get(name, []))
        if curve:
            chart = _chart(name.capitalize(), note, curve, marked, steps, includes=(0, 1))
            charts.append(replace(chart, best_label="Recommended"))
    return charts


def _points_up_to(steps: int, curve: Curve) -> Curve:
    return sorted((step, value) for step, value in curve if 0 <= step <= steps and math.isfinite(value))


def _chart(
    title: str, note: str, curve: Curve, best_steps: set[int], steps: int, includes: Sequence[float] = ()
) -> Chart:
    """Lay out a curve. The vertical axis covers its values, and those in `includes`."""
    size = math.ceil(len(curve) / MAX_POINTS)  # neighbours that are averaged into one point
    means = []
    for start in range(0, len(curve), size):
        group_steps, group_values = zip(*curve[start : start + size], strict=True)
        means.append((statistics.fmean(group_steps), statistics.fmean(group_values)))
    values = [*includes, *(value for _, value in means)]
    lowest = min(values)
    highest = max(values)
    margin = 0 if includes else max((highest - lowest) / 20, abs(highest) / 1e4, 1e-9)
    low = lowest - margin
    high = highest + margin

    def x(step: float) -> float:
        return round(100 * step / max(steps, 1), 2)

    def y(value: float) -> float:
        return round(100 * (high - value) / (high - low), 2)

    if size > 1:
        note += f" Each point is the mean of {size} values."
    return Chart(
        title=title,
        note=note,
        points=[(x(step), y(value)) for step, value in means],
        x_labels=[(x(step), text) for step, text in _ticks(0, steps, min_gap=1)],
        y_labels=[(y(value), text) for value, text in _ticks(low, high)],
        best_steps={step: x(step) for step in sorted(best_steps)},
    )


def _ticks(low: float, high: float, min_gap: float = 0) -> list[Label]:
    """Choose two to six round numbers to label an axis with."""
    rough = max((high - low) / 5, min_gap)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    decimals = max(0, -math.floor(math.log10(gap)))
    return [(n * gap, f"{n * gap:.{decimals}f}") for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
