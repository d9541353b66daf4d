"""The tabs, and the ways between them."""

from typing import Any

import gradio as gr

from lorapod.console.desk import Desk
from lorapod.console.markup import html, panel, telling_errors
from lorapod.console.pages.data import DataPage
from lorapod.console.pages.history import HistoryPage
from lorapod.console.pages.job import JobPage
from lorapod.console.pages.settings import SettingsPage
from lorapod.console.pages.start import StartPage


def build(desk: Desk, about_home: str) -> gr.Blocks:
    with gr.Blocks(title="lorapod", analytics_enabled=False) as app:
        with gr.Row(elem_id="top"):
            panel(value=html("top"), scale=1, min_width=160)
            demo = gr.Button("Try the demo", scale=0, min_width=130, size="md")
        with gr.Tabs(elem_id="tabs") as tabs:
            tab = {name: gr.Tab(name.title(), id=name) for name in ("data", "settings", "start", "job", "history")}
            with tab["data"]:
                data = DataPage(desk)
            with tab["settings"]:
                settings = SettingsPage(desk, data.switches)
            with tab["start"]:
                start = StartPage(desk)
            with tab["job"]:
                job = JobPage(desk)
            with tab["history"]:
                history = HistoryPage(desk)
        panel(value=html("foot", text=about_home))
        current = gr.State("")

        def arrive(trigger: Any) -> Any:
            """At the tab that the desk names, with all that it shows."""
            step = trigger(lambda: (gr.Tabs(selected=_tab_of(desk.kept.tab)), desk.kept.tab), None, [tabs, current])
            step = step.then(settings.restore, None, settings.restored, show_progress="hidden")
            return show(step.then)

        def show(trigger: Any) -> None:
            for name, page in (("data", data), ("settings", settings), ("job", job), ("history", history)):
                trigger(_if_at(name, page.show, len(page.outputs)), current, page.outputs, show_progress="hidden")
            waiting = trigger(_if_at("start", start.wait, len(start.outputs)), current, start.outputs)
            waiting.then(start.check, current, start.outputs, show_progress="hidden", trigger_mode="always_last")

        def go(name: str) -> str:
            with desk.editing() as kept:
                kept.tab = name
            return name

        @telling_errors
        def from_history(event: gr.EventData) -> None:
            desk.start_from(event.job) if event.action == "reuse" else job.open(event.job)

        arrive(app.load)
        for name in tab:
            show(tab[name].select(lambda name=name: go(name), None, current, show_progress="hidden").then)
        arrive(demo.click(lambda: go("demo") and None).then)
        arrive(data.next.click(lambda: go("settings") and None).then)
        arrive(settings.next.click(settings.keep, settings.inputs).then(lambda: go("start") and None).then)
        arrive(start.started.success)
        arrive(job.reused.success)
        arrive(history.list.select(from_history).success)
        show(start.again.then)
        show(data.kind.input(settings.choose_kind, data.kind, settings.restored).then)
    return app


def _tab_of(place: str) -> str:
    """The demo has the Start tab to itself, and leaves the user's own settings alone."""
    return "start" if place == "demo" else place


def _if_at(name: str, work: Any, count: int) -> Any:
    return lambda place: work() if _tab_of(place) == name else [gr.skip()] * count if count > 1 else gr.skip()
