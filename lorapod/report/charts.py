"""Loss curves for an SVG. Positions are percentages, so that a chart fits any width with its text at one size."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lorapod.formats.metrics import Curve
from lorapod.report.summary import LoraFile

MOST_POINTS = 100
_KINDS = {
    "validation_loss": ("Validation loss", "On held-out items, with fixed noise."),
    "probe_loss": ("Probe loss", "On items that are trained on, with fixed noise."),
    "loss": ("Training loss", "Mostly shows which noise levels were drawn."),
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
    picks: dict[int, float]  # step -> from the left


def charts_of(curves: Mapping[str, Curve], loras: Sequence[LoraFile], steps: int, *, picked: bool) -> list[Chart]:
    """One for each curve, as their levels differ by more than they move. Experts' curves replace their mean."""
    charts = []
    for kind, (title, note) in _KINDS.items():
        experts = [lora.expert for lora in loras if f"{kind}_{lora.expert}" in curves]
        for expert in experts or [None]:
            whole = curves.get(f"{kind}_{expert}" if expert else kind, [])
            if curve := sorted(point for point in whole if 0 <= point[0] <= steps and math.isfinite(point[1])):
                picks = {lora.step for lora in loras if picked and lora.step and lora.expert == expert}
                name = f"{title}, {expert.replace('_', ' ')}" if expert else title
                charts.append(_chart(name, note, curve, picks, steps))
    return charts


def _chart(title: str, note: str, curve: Curve, picks: set[int], steps: int) -> Chart:
    size = math.ceil(len(curve) / MOST_POINTS)
    runs = [curve[start : start + size] for start in range(0, len(curve), size)]
    means = [(statistics.fmean(s for s, _ in run), statistics.fmean(v for _, v in run)) for run in runs]
    low, high = min(value for _, value in means), max(value for _, value in means)
    margin = max((high - low) / 20, abs(high) / 1e4, 1e-9)
    low, high = low - margin, high + margin

    def x(step: float) -> float:
        return round(100 * step / max(steps, 1), 2)

    def y(value: float) -> float:
        return round(100 * (high - value) / (high - low), 2)

    return Chart(
        title=title,
        note=f"{note} Each point is the mean of {size}." if size > 1 else note,
        points=[(x(step), y(value)) for step, value in means],
        x_labels=[(x(step), text) for step, text in _ticks(0, steps, least=1)],
        y_labels=[(y(value), text) for value, text in _ticks(low, high)],
        picks={step: x(step) for step in sorted(picks)},
    )


def _ticks(low: float, high: float, least: float = 0) -> list[Label]:
    """Round numbers, two to six of them."""
    rough = max((high - low) / 5, least)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    decimals = max(0, -math.floor(math.log10(gap)))
    return [(n * gap, f"{n * gap:.{decimals}f}") for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
