"""Job: one job as it runs, and when it is done."""

import itertools
from typing import Any

import gradio as gr

from lorapod.client.display import activity, figures, quote_in_words
from lorapod.config.request import parse_request
from lorapod.console.job_watcher import JobWatcher
from lorapod.console.render import html, panel, telling_errors
from lorapod.console.state import ConsoleState
from lorapod.core.errors import JobError
from lorapod.formats.output_folder import preview_slot
from lorapod.hub.lookups import hub_url
from lorapod.report.charts import charts_of
from lorapod.report.sample_grid import spread

_TICK_SECONDS, _MOST_COLUMNS = 1, 6


class JobPage:
    def __init__(self, desk: ConsoleState) -> None:
        self._desk, shown, state = desk, gr.State([]), panel(elem_id="state")
        with gr.Group(visible=False) as going_on, gr.Row():
            steps = gr.Textbox(
                label="Steps in all", info="More go on from where it is", placeholder="as before", min_width=140
            )
            cap = gr.Textbox(
                label="Spending cap ($)", info="Over the whole job", placeholder="as before", min_width=140
            )
        with gr.Row():
            stop = gr.Button("Stop and save", variant="stop", visible=False)
            resume = gr.Button("Resume", variant="primary", visible=False)
        previews, curves, log = (panel(elem_id=name) for name in ("previews", "curves", "log"))
        self.outputs = [state, going_on, cap, stop, resume, previews, curves, log, shown]

        gr.Timer(_TICK_SECONDS).tick(self.show, [shown, steps], self.outputs, show_progress="hidden")
        stop.click(self._stop, shown)
        resume.click(self._resume, [shown, steps, cap], [steps, cap])

    def open(self, job_id: str) -> None:
        self._desk.follow(self._desk.client().job(job_id))
        with self._desk.editing() as kept:
            kept.job, kept.tab = job_id, "job"

    def show(self, shown: list[Any] | None = None, steps: str | None = "") -> list[Any]:
        """Only what has changed is sent, so that nothing flickers or loses its place."""
        try:
            follower = self._desk.follower(self._desk.kept.job) if self._desk.kept.job else None
        except JobError:  # it has been forgotten
            follower = None
        parts = _parts(follower, (steps or "").strip()) if follower else _nothing()
        now = [follower and follower.job.id, *map(repr, parts)]
        before = shown[1:] if shown else [None] * len(parts)
        return [*(gr.skip() if repr(part) == old else part for part, old in zip(parts, before, strict=True)), now]

    @telling_errors
    def _stop(self, shown: list[Any]) -> None:
        self._desk.client().job(shown[0]).cancel()

    @telling_errors
    def _resume(self, shown: list[Any], steps: str | None, cap: str | None) -> list[str]:
        typed = {"steps": (steps or "").strip() or None, "max_cost_usd": (cap or "").strip() or None}
        job, params = self._desk.client().job(shown[0]), parse_request({"params": typed}, {}).params
        try:
            job.resume(steps=params.steps, max_cost_usd=params.max_cost_usd)
        finally:
            self._desk.follow(job, goes_on=True)
        return ["", ""]


def _nothing() -> list[Any]:
    hidden = gr.update(visible=False)
    return [html("foot", text="No job is open. Start one, or choose one in History."), *[hidden] * 4, "", "", ""]


def _parts(follower: JobWatcher, steps: str) -> list[Any]:
    status, glimpse = follower.status, follower.glimpse
    is_over = follower.is_done
    is_waiting = status.state == "paused" and not follower.goes_on
    more = int(steps) if steps.isascii() and steps.isdigit() and len(steps) < 10 else None
    may_resume = bool(follower.job.request) and (is_over or is_waiting)
    label = "Train further" if status.state == "finished" else "Resume"
    if may_resume and (more or status.state != "finished"):
        label += f": {quote_in_words(follower.job.quote_to_go_on(more))}"
    facts = {"activity": activity(status), "figures": figures(status), "links": _links(follower), "is_over": is_over}
    charts = charts_of(glimpse.curves, [], status.step, picked=False)
    return [
        html("state", status=status, result=follower.result, trouble=follower.trouble, **facts),
        gr.update(visible=may_resume and is_over),
        gr.update(visible=status.usd is not None or status.where != "local"),
        gr.update(visible=not status.has_ended, interactive=status.state != "stopping"),
        gr.update(visible=may_resume, value=label, variant="secondary" if status.state == "finished" else "primary"),
        html("previews", rows=_rows(follower), folder=follower.folder, is_over=is_over),
        html("curves", charts=charts),
        html("log", text=follower.log),
    ]


def _rows(follower: JobWatcher) -> list[list[Any]]:
    """For each prompt: the base model's, some on the way, and the newest."""

    def index(preview: Any) -> int:
        return (preview_slot(preview.file) or (0, 0))[1]

    previews = sorted(follower.glimpse.previews, key=index)
    return [spread(list(row), _MOST_COLUMNS) for _, row in itertools.groupby(previews, index)]


def _links(follower: JobWatcher) -> dict[str, str]:
    status, pushed = follower.status, str((follower.result or {}).get("pushed_to") or "").removeprefix("hf://")
    owner, _, rest = status.store.removeprefix("hf://").partition("/")
    repo, _, folder = rest.partition("/")
    tree = "/".join(filter(None, [hub_url(), owner, repo, "tree/main", folder, status.name]))
    links = {
        "Model page on the Hub": pushed and f"{hub_url()}/{pushed}",
        "Files on the Hub": status.store.startswith("hf://") and tree,
        "Weights & Biases": status.tracking_url,
        "RunPod": not status.has_ended and status.console_url,
    }
    return {
        label: url for label, url in links.items() if isinstance(url, str) and url.startswith(("https://", hub_url()))
    }
