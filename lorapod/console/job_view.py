"""The parts of a job's page, rendered from what its watcher has seen."""

import itertools
from typing import Any

from lorapod.client import Status
from lorapod.client.display import (
    activity,
    count_pictures,
    describe_kept_pods,
    other_recommended_step,
    store_warning,
)
from lorapod.console.job_commands import JobCommand
from lorapod.console.job_copy import file_url, job_url
from lorapod.console.job_watcher import JobWatcher
from lorapod.console.render import html
from lorapod.core.redact import Redactor
from lorapod.core.results import Result
from lorapod.core.units import format_duration, format_usd
from lorapod.data.default_samples import DRIFT_PROMPT
from lorapod.formats.output_folder import parse_preview_key
from lorapod.formats.records import StoredPreview
from lorapod.hub.lookups import hub_url
from lorapod.report.charts import charts_of, score_charts
from lorapod.report.page import REPORT
from lorapod.report.sample_grid import spread

_MAX_PREVIEW_COLUMNS = 6


def job_fragments(watcher: JobWatcher) -> dict[str, str]:
    """Return the HTML of each part, by its element's id.

    The buttons are in parts that hold no running figure, because replacing a button under the pointer loses a click.
    """
    status = watcher.status
    result = watcher.result
    glimpse = watcher.glimpse
    command = watcher.commands.latest(status)
    recommended_step = glimpse.recommendation.step
    preview_columns = 2 if status.has_ended else _MAX_PREVIEW_COLUMNS
    charts = score_charts(glimpse.curves, status.step, recommended_step)
    charts += charts_of(glimpse.curves, [], status.step, marks_best=False)
    shared = {
        "status": status,
        "result": result,
        "command": command,
        "address": job_url(status.job_id),
        "link_to": lambda file: file_url(status.job_id, file),
        "saved_step": result["steps_done"] if result and result.get("loras") else status.stored_step or 0,
    }
    return {
        "job-badge": badge(status),
        "job-progress": html("job/progress", position=describe_position(status), figures=_figures(status), **shared),
        "job-notices": html(
            "job/notices",
            has_stop_failed=_has_stop_failed(status, command, watcher.error),
            trouble=watcher.error,
            store_warning=store_warning(status),
            is_downloading=status.has_ended and watcher.wants_files and not (result or watcher.is_done),
            advice=glimpse.recommendation.advice,
            **shared,
        ),
        "job-buttons": html(
            "job/buttons",
            recommended_loras=_other_recommended_loras(result),
            report=REPORT if result and (result.get("report") or watcher.copy.find(REPORT)) else None,
            links=_links(status, result),
            **shared,
        ),
        "job-kept": html("job/kept-pods", text=describe_kept_pods(status), **shared),
        "job-previews": html(
            "job/previews",
            rows=_preview_rows(glimpse.previews, preview_columns, recommended_step),
            recommended_step=recommended_step,
            drift_prompt=DRIFT_PROMPT,
            wording=Redactor().wording,
            **shared,
        ),
        "job-charts": html("job/charts", charts=charts),
        "job-log": html("job/log", text=watcher.log),
    }


def badge(status: Status) -> str:
    return html("job/badge", status=status, activity=activity(status))


def describe_position(status: Status) -> str:
    """Say how far a job is, as in "Step 260 of 1,000" or "1 of 4 pictures"."""
    if status.action == "generate":
        return f"{status.step:,} of {count_pictures(status.steps_total or status.step)}"
    return f"Step {status.step:,}" + (f" of {status.steps_total:,}" if status.steps_total else "")


def _has_stop_failed(status: Status, command: JobCommand | None, trouble: str | None) -> bool:
    if not status.is_stop_pending:
        return bool(command and command.kind == "interrupt" and command.error)
    return bool(trouble or (command and not command.is_running))


def _figures(status: Status) -> dict[str, str]:
    """Return those of the time left, cost, cap, loss and GPU use that are known, by label."""
    is_running = status.state == "running"
    figures = {}
    if is_running and status.eta_seconds is not None:
        figures["Time left"] = format_duration(status.eta_seconds)
    if status.usd is not None:
        figures["Cost" if status.has_ended else "Cost so far"] = format_usd(status.usd)
    if status.max_cost_usd and status.state != "finished":
        figures["Spending cap"] = format_usd(status.max_cost_usd)
    if status.loss is not None:
        figures["Loss"] = f"{status.loss:.4f}"
    if is_running and status.gpu_use is not None:
        figures["GPU use"] = f"{status.gpu_use:.0f}%"
    if status.unstored_seconds:
        figures["Nothing stored for"] = format_duration(status.unstored_seconds)
    return figures


def _other_recommended_loras(result: Result | None) -> list[dict[str, Any]]:
    """Return the files of the recommended save, unless they are the result's `loras`."""
    if not (result and result.get("loras")):
        return []
    step = other_recommended_step(result)
    return [lora for save in result.get("saves") or [] if save["step"] == step for lora in save["loras"]]


def _preview_rows(
    previews: list[StoredPreview], columns: int, recommended_step: int | None
) -> list[list[StoredPreview]]:
    """Make a row for each prompt, spread from the base model's preview to the newest, with the recommended save's."""
    rows = []
    for _, group in itertools.groupby(sorted(previews, key=_prompt_index), _prompt_index):
        by_step = {preview.step: preview for preview in group}
        steps = spread(list(by_step), columns)
        if recommended_step is not None and recommended_step in by_step.keys() - steps:
            steps = sorted({*spread(list(by_step), max(2, columns - 1)), recommended_step})
        rows.append([by_step[step] for step in steps])
    return rows


def _prompt_index(preview: StoredPreview) -> int:
    _step, index = parse_preview_key(preview.file) or (0, 0)
    return index


def _links(status: Status, result: Result | None) -> dict[str, str]:
    """Return the job's pages on other sites, by label."""
    pushed_repo = str((result or {}).get("pushed_to") or "").removeprefix("hf://")
    links = {}
    if pushed_repo:
        links["Model page on Hugging Face"] = f"{hub_url()}/{pushed_repo}"
    if status.store.startswith("hf://") and status.action == "train":
        links["Files on Hugging Face"] = _hub_folder_url(status)
    if status.tracking_url:
        links["Weights & Biases"] = status.tracking_url
    if status.console_url and (status.kept_pods or not status.has_ended):
        links["RunPod"] = status.console_url
    # Some of these come from a worker, so anything but a web address is dropped.
    return {label: url for label, url in links.items() if str(url).startswith(("https://", f"{hub_url()}/"))}


def _hub_folder_url(status: Status) -> str:
    owner, _, repo_and_folder = status.store.removeprefix("hf://").partition("/")
    repo, _, folder = repo_and_folder.partition("/")
    return "/".join(part for part in [hub_url(), owner, repo, "tree/main", folder, status.name] if part)
