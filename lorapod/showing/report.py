"""`report.html`: one file, with no script and nothing to fetch."""

import time
from collections.abc import Mapping
from typing import Any

import lorapod
from lorapod.data.items import ScannedDataset
from lorapod.outputs import Outputs
from lorapod.results import publishable
from lorapod.showing import facts, thumbnails
from lorapod.showing.charts import charts_of
from lorapod.showing.grid import grid_of
from lorapod.showing.snippets import comfy_snippet, diffusers_snippet
from lorapod.showing.templating import render
from lorapod.showing.tiles import tiles_of
from lorapod.showing.trained import Trained, curves_in

REPORT = "report.html"


def report_page(
    trained: Trained,
    result: Mapping[str, Any],
    datasets: list[ScannedDataset],
    outputs: Outputs,
    seconds: float,
    *,
    own_trainer: bool = True,
) -> bytes:
    """`result` is the job's, with its receipt. Pictures that are not ready after `seconds` are left out."""
    end, result = time.monotonic() + seconds, publishable(result, trained.redactor)
    charts = charts_of(curves_in(outputs), trained.loras, trained.steps, picked=bool(trained.picks))
    grid, tiles = grid_of(trained, outputs.folder), tiles_of(trained, datasets)
    pictures = [*grid.thumbnails, *(picture for tile in tiles for picture in (tile.picture, *tile.beside.values()))]
    return render(
        "report.html",
        undrawn=thumbnails.draw(pictures, end - time.monotonic()),
        trained=trained,
        result=result,
        ending=facts.ENDINGS.get(result["stop_reason"], result["stop_reason"]),
        headline=facts.headline(trained, result),
        grid=grid,
        charts=charts,
        tiles=tiles,
        items=sum(len(dataset.items) for dataset in datasets),
        own_trainer=own_trainer,
        settings=facts.settings(trained),
        plan=facts.plan(result),
        receipt=facts.receipt(result),
        diffusers=diffusers_snippet(trained),
        comfy=comfy_snippet(trained),
        version=lorapod.__version__,
    ).encode()
