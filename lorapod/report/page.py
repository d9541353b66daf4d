"""The HTML report. It is one file, which runs no script and loads nothing from the web."""

import time
from collections.abc import Mapping
from typing import Any

import lorapod
from lorapod.core.results import sanitise_result
from lorapod.data.items import ScannedDataset
from lorapod.formats.output_folder import OutputFolder
from lorapod.report import tables, thumbnails
from lorapod.report.charts import charts_of, score_charts
from lorapod.report.dataset_grid import tiles_of
from lorapod.report.rendering import render
from lorapod.report.sample_grid import grid_of
from lorapod.report.snippets import comfy_snippet, diffusers_snippet
from lorapod.report.summary import TrainingSummary, curves_in

REPORT = "report.html"


def report_page(
    trained: TrainingSummary,
    result: Mapping[str, Any],
    datasets: list[ScannedDataset],
    outputs: OutputFolder,
    seconds: float,
    *,
    uses_builtin_trainer: bool = True,
) -> bytes:
    """Render the report. `result` is the job's, with its costs. Pictures not ready after `seconds` are left out."""
    end = time.monotonic() + seconds
    result = sanitise_result(result, trained.redactor)
    curves = curves_in(outputs)
    charts = charts_of(curves, trained.loras, trained.steps, marks_best=bool(trained.best_loras))
    grid = grid_of(trained, outputs.folder)
    tiles = tiles_of(trained, datasets)
    pictures = grid.thumbnails
    for tile in tiles:
        pictures += [tile.picture, *tile.beside.values()]
    return render(
        "report.html",
        missing_pictures=thumbnails.render_all(pictures, end - time.monotonic()),
        trained=trained,
        result=result,
        ending=tables.ENDINGS.get(result["stop_reason"], result["stop_reason"]),
        headline=tables.headline(trained, result),
        grid=grid,
        charts=charts,
        score_charts=score_charts(curves, trained.steps, trained.recommendation.step),
        tiles=tiles,
        items=sum(len(dataset.items) for dataset in datasets),
        uses_builtin_trainer=uses_builtin_trainer,
        settings=tables.settings(trained),
        plan=tables.plan(result),
        timings_and_cost=tables.timings_and_cost(result),
        diffusers=diffusers_snippet(trained),
        comfy=comfy_snippet(trained),
        version=lorapod.__version__,
    ).encode()
