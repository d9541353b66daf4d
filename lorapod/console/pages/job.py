"""The Job tab, which shows one job while it runs and after it has ended."""

import itertools
from dataclasses import dataclass
from typing import Any

import gradio as gr
from markupsafe import escape

from lorapod.client import Job, Status
from lorapod.client.display import (
    activity,
    describe_kept_pods,
    describe_quote,
    figures,
    other_recommended_step,
    store_warning,
)
from lorapod.config.request import parse_request
from lorapod.console.job_watcher import JobWatcher
from lorapod.console.render import html, panel, show_errors
from lorapod.console.state import ConsoleState
from lorapod.core.errors import JobError
from lorapod.core.units import format_usd
from lorapod.data.default_samples import DRIFT_PROMPT
from lorapod.formats.output_folder import parse_preview_key
from lorapod.formats.records import StoredPreview
from lorapod.hub.lookups import hub_url
from lorapod.report.charts import charts_of, score_charts
from lorapod.report.sample_grid import spread

_REFRESH_SECONDS = 1
_MAX_PREVIEW_COLUMNS = 6
_NO_JOB = "No job is open. Start a job, or open one on the History tab."


@dataclass(frozen=True)
class _ShownJob:
    """What one browser window shows on this tab."""

    job_id: str | None
    value_reprs: list[str]  # of the value that each component was last sent


class JobPage:
    def __init__(self, state: ConsoleState) -> None:
        self._state = state
        shown = gr.State(None)  # a _ShownJob
        summary = panel(elem_id="state")
        with gr.Group(visible=False) as resume_options, gr.Row():
            steps_box = gr.Textbox(
                label="Total steps",
                info="Training resumes from the last checkpoint",
                placeholder="unchanged",
                min_width=140,
            )
            cap_box = gr.Textbox(
                label="Spending cap ($)",
                info="Includes what the job has already cost",
                placeholder="unchanged",
                min_width=140,
            )
        with gr.Row():
            stop_button = gr.Button("Stop and save", variant="stop", visible=False)
            resume_button = gr.Button("Resume", variant="primary", visible=False)
        with gr.Row(visible=False) as kept_row:
            recover_button = gr.Button("Get the LoRA from its pod (billed for a few minutes)", variant="primary")
            discard_button = gr.Button("Discard it and remove the pod", variant="stop")
        previews = panel(elem_id="previews")
        curves = panel(elem_id="curves")
        log = panel(elem_id="log")
        controls = [resume_options, cap_box, stop_button, resume_button, kept_row]
        self.outputs = [summary, *controls, previews, curves, log, shown]

        gr.Timer(_REFRESH_SECONDS).tick(self.show, [shown, steps_box], self.outputs, show_progress="hidden")
        stop_button.click(self._stop, shown)
        recover_button.click(self._recover, shown)
        discard_button.click(self._discard, shown)
        resume_button.click(self._resume, [shown, steps_box, cap_box], [steps_box, cap_box])

    def open(self, job_id: str) -> None:
        self._state.watch(self._state.client().job(job_id))
        with self._state.editing() as saved:
            saved.job = job_id
            saved.tab = "job"

    def show(self, shown: _ShownJob | None = None, steps_text: str | None = "") -> list[Any]:
        """Update only the components that have changed, so that nothing flickers or loses its scroll position."""
        watcher = self._open_watcher()
        if watcher:
            job_id = watcher.job.id
            values = _job_values(watcher, _parse_steps(steps_text))
        else:
            job_id = None
            values = _empty_values()
        now_shown = _ShownJob(job_id, [repr(value) for value in values])
        if shown:
            pairs = zip(values, shown.value_reprs, strict=True)
            values = [gr.skip() if repr(value) == old_repr else value for value, old_repr in pairs]
        return [*values, now_shown]

    def _open_watcher(self) -> JobWatcher | None:
        job_id = self._state.saved.job
        if not job_id:
            return None
        try:
            return self._state.watcher(job_id)
        except JobError:  # the job is no longer in the history
            return None

    @show_errors
    def _stop(self, shown: _ShownJob | None) -> None:
        self._job_of(shown).cancel()

    @show_errors
    def _recover(self, shown: _ShownJob | None) -> None:
        job = self._job_of(shown)
        try:
            job.recover(lambda message: gr.Info(str(escape(message)), duration=30))
        finally:
            self._state.watch(job)

    @show_errors
    def _discard(self, shown: _ShownJob | None) -> None:
        job = self._job_of(shown)
        if job.status.has_ended:  # Another window may have resumed it.
            job.cancel(force=True)
        self._state.watch(job)

    @show_errors
    def _resume(self, shown: _ShownJob | None, steps_text: str | None, cap_text: str | None) -> list[str]:
        job = self._job_of(shown)
        params = parse_request({"params": {"max_cost_usd": (cap_text or "").strip() or None}}, {}).params
        try:
            job.resume(steps=(steps_text or "").strip() or None, max_cost_usd=params.max_cost_usd)
        finally:
            self._state.watch(job, resume_paused=True)
        return ["", ""]

    def _job_of(self, shown: _ShownJob | None) -> Job:
        """Return the job that this window shows. Another window may have opened a different one since."""
        if not (shown and shown.job_id):
            raise JobError("invalid_request", _NO_JOB)
        return self._state.client().job(shown.job_id)


def _parse_steps(text: str | None) -> str | None:
    """Return the total or the "+500" in the box for steps, or None while it holds anything else."""
    text = (text or "").strip()
    digits = text.removeprefix("+")
    if digits.isascii() and digits.isdigit() and len(digits) < 8 and int(digits):
        return text
    return None


def _empty_values() -> list[Any]:
    hidden = gr.update(visible=False)
    return [html("foot", text=_NO_JOB), hidden, hidden, hidden, hidden, hidden, "", "", ""]


def _job_values(watcher: JobWatcher, new_steps: str | None) -> list[Any]:
    """Return a value for each component in JobPage.outputs but the last."""
    status = watcher.status
    is_done = watcher.is_done
    is_finished = status.state == "finished"
    waits_for_user = status.state == "paused" and not watcher.resumes_paused
    has_request = bool(watcher.job.request)  # a pod that another computer started has none
    can_resume = has_request and (is_done or waits_for_user)
    resume_label = "Train further" if is_finished else "Resume"
    if can_resume and (new_steps or not is_finished):
        quote = watcher.job.quote_resume(new_steps)
        resume_label += f": {describe_quote(quote)}"
        if quote["max_cost_usd"] != status.max_cost_usd:
            resume_label += f", with a cap of {format_usd(quote['max_cost_usd'])}"

    glimpse = watcher.glimpse
    recommended_step = glimpse.recommendation.step
    summary = html(
        "state",
        status=status,
        result=watcher.result,
        advice=glimpse.recommendation.advice,
        recommended_loras=_other_recommended_loras(watcher.result),
        folder=watcher.folder,
        trouble=watcher.error,
        warnings=[text for text in (store_warning(status), describe_kept_pods(status)) if text],
        activity=activity(status),
        figures=figures(status),
        links=_links(watcher),
        is_over=is_done,
    )
    resume_options = gr.update(visible=can_resume and is_done)
    cap_box = gr.update(visible=status.usd is not None or status.where != "local")
    stop_button = gr.update(visible=not status.has_ended, interactive=status.state != "stopping")
    resume_button = gr.update(visible=can_resume, value=resume_label, variant="secondary" if is_finished else "primary")
    kept_row = gr.update(visible=is_done and bool(status.kept_pods))
    previews = html(
        "previews",
        rows=_preview_rows(glimpse.previews, 2 if is_done else _MAX_PREVIEW_COLUMNS, recommended_step),
        recommended_step=recommended_step,
        drift_prompt=DRIFT_PROMPT,
        folder=watcher.folder,
        is_over=is_done,
    )
    charts = score_charts(glimpse.curves, status.step, recommended_step)
    charts += charts_of(glimpse.curves, [], status.step, marks_best=False)
    curves = html("curves", charts=charts)
    log = html("log", text=watcher.log)
    return [summary, resume_options, cap_box, stop_button, resume_button, kept_row, previews, curves, log]


def _other_recommended_loras(result: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return the files of the recommended save, unless they are the result's `loras`."""
    if result is None:
        return []
    step = other_recommended_step(result)
    return [lora for save in result["saves"] if save["step"] == step for lora in save["loras"]]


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


def _links(watcher: JobWatcher) -> dict[str, str]:
    """Return the job's pages on other sites, by label."""
    status = watcher.status
    pushed_repo = str((watcher.result or {}).get("pushed_to") or "").removeprefix("hf://")
    links = {}
    if pushed_repo:
        links["Model page on Hugging Face"] = f"{hub_url()}/{pushed_repo}"
    if status.store.startswith("hf://"):
        links["Files on Hugging Face"] = _hub_folder_url(status)
    if status.tracking_url:
        links["Weights & Biases"] = status.tracking_url
    if status.console_url and not status.has_ended:
        links["RunPod"] = status.console_url
    # Some of these come from a worker, so anything but a web address is dropped.
    return {label: url for label, url in links.items() if str(url).startswith(("https://", hub_url()))}


def _hub_folder_url(status: Status) -> str:
    owner, _, repo_and_folder = status.store.removeprefix("hf://").partition("/")
    repo, _, folder = repo_and_folder.partition("/")
    return "/".join(part for part in [hub_url(), owner, repo, "tree/main", folder, status.name] if part)
