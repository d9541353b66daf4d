"""The tabs, and the ways between them."""

import functools
from typing import Any

import gradio as gr

from lorapod.console.pages.data import DataPage
from lorapod.console.pages.history import HistoryPage
from lorapod.console.pages.job import JobPage
from lorapod.console.pages.settings import SettingsPage
from lorapod.console.pages.start import DEMO, StartPage
from lorapod.console.render import QUIETLY, html, panel, telling_errors
from lorapod.console.state import ConsoleState

_TABS = ("data", "settings", "start", "job", "history")


def build(desk: ConsoleState, about_home: str) -> gr.Blocks:
    with gr.Blocks(title="lorapod", analytics_enabled=False) as app:
        place = gr.State(None)  # of this page: a tab, or the demo; none until it has loaded
        with gr.Row(elem_id="top"):
            panel(value=html("top"), scale=1, min_width=160)
            demo = gr.Button("Try the demo", scale=0, min_width=130, size="md")
        with gr.Tabs(elem_id="tabs") as tabs:
            tab = {name: gr.Tab(name.title(), id=name) for name in _TABS}
            with tab["data"]:
                data = DataPage(desk)
            with tab["settings"]:
                settings = SettingsPage(desk, data.switches)
            with tab["start"]:
                start = StartPage(desk, place)
            with tab["job"]:
                job = JobPage(desk)
            with tab["history"]:
                history = HistoryPage(desk)
        panel(value=html("foot", text=about_home))

        def arrive(name: str, before: str | None) -> str | None:
            if before is None or (before, name) == (DEMO, "start"):
                return before
            with desk.editing() as kept:
                kept.tab = name
            return name

        def as_the_desk_has_it() -> list[Any]:
            return [gr.Tabs(selected=desk.kept.tab), desk.kept.tab, *settings.restore()]

        @telling_errors
        def from_history(event: gr.EventData) -> None:
            desk.start_from(event.job) if event.action == "reuse" else job.open(event.job)

        # Selecting a tab, by hand or from here, fills it.
        arrived = {name: tab[name].select(functools.partial(arrive, name), place, place, **QUIETLY) for name in _TABS}
        for name, page in (("data", data), ("settings", settings), ("job", job), ("history", history)):
            arrived[name].then(page.show, None, page.outputs, **QUIETLY)
            arrived[name].then(start.wait, None, start.outputs, **QUIETLY)
        kept = arrived["start"].then(settings.keep_all, settings.inputs, **QUIETLY)
        for step in (kept, start.again, start.visits.change(lambda: None, **QUIETLY)):
            step.then(start.check, place, start.outputs, **QUIETLY)

        for trigger in (app.load, start.started.success, history.list.select(from_history).success):
            restored = trigger(as_the_desk_has_it, None, [tabs, place, *settings.inputs], **QUIETLY)
            restored.then(None, js='() => document.body.classList.add("ready")')
        data.next.click(lambda: gr.Tabs(selected="settings"), None, tabs, **QUIETLY)
        settings.next.click(lambda: gr.Tabs(selected="start"), None, tabs, **QUIETLY)
        demo.click(_to_demo, [place, start.visits], [tabs, place, start.visits], **QUIETLY)
        chosen = data.kind.input(settings.choose_kind, data.kind, settings.inputs, **QUIETLY)
        chosen.then(data.show, None, data.outputs, **QUIETLY)
    return app


def _to_demo(place: str | None, visits: int) -> list[Any]:
    return [gr.Tabs(selected="start"), DEMO, visits + (place in ("start", DEMO))]
