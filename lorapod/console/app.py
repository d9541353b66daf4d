"""The console's layout, and the events that connect its tabs."""

import functools
from typing import Any

import gradio as gr

from lorapod.console.pages.data import DataPage
from lorapod.console.pages.history import HistoryPage
from lorapod.console.pages.job import JobPage
from lorapod.console.pages.settings import SettingsPage
from lorapod.console.pages.start import DEMO, StartPage
from lorapod.console.render import IN_BACKGROUND, html, panel, show_errors
from lorapod.console.state import ConsoleState

_TABS = ("data", "settings", "start", "job", "history")


def build_app(state: ConsoleState, home_note: str) -> gr.Blocks:
    with gr.Blocks(title="lorapod", analytics_enabled=False) as app:
        console = _ConsoleTabs(state, home_note)
        console.fill_tabs_when_selected()
        console.restore_after_jumps(app)
        console.connect_buttons()
    return app


class _ConsoleTabs:
    """The components of the whole console. It must be made and connected inside a `gr.Blocks`."""

    def __init__(self, state: ConsoleState, home_note: str) -> None:
        self._state = state
        # What one browser window shows: a tab's name, or DEMO. It is None until the window has loaded.
        self._view = gr.State(None)
        with gr.Row(elem_id="top"):
            panel(value=html("top"), scale=1, min_width=160)
            self._demo_button = gr.Button("Try the demo", scale=0, min_width=130, size="md")
        with gr.Tabs(elem_id="tabs") as self._tab_bar:
            self._tabs = {name: gr.Tab(name.title(), id=name) for name in _TABS}
            with self._tabs["data"]:
                self._data = DataPage(state)
            with self._tabs["settings"]:
                self._settings = SettingsPage(state, self._data.checkboxes)
            with self._tabs["start"]:
                self._start = StartPage(state, self._view)
            with self._tabs["job"]:
                self._job = JobPage(state)
            with self._tabs["history"]:
                self._history = HistoryPage(state)
        panel(value=html("foot", text=home_note))

    def fill_tabs_when_selected(self) -> None:
        """Refresh a tab's content whenever it is selected, by the user or by an event."""
        start = self._start
        selected = {
            name: tab.select(functools.partial(self._remember_tab, name), self._view, self._view, **IN_BACKGROUND)
            for name, tab in self._tabs.items()
        }
        pages: dict[str, DataPage | SettingsPage | JobPage | HistoryPage] = {
            "data": self._data,
            "settings": self._settings,
            "job": self._job,
            "history": self._history,
        }
        for name, page in pages.items():
            queue = DataPage.QUEUE if page is self._data else None
            selected[name].then(page.show, None, page.outputs, concurrency_id=queue, **IN_BACKGROUND)
            selected[name].then(start.clear_quote, None, start.outputs, **IN_BACKGROUND)

        settings_saved = selected["start"].then(self._settings.save_all, self._settings.inputs, **IN_BACKGROUND)
        check_requested = start.check_requests.change(lambda: None, **IN_BACKGROUND)
        for event in (settings_saved, start.keys_saved, check_requested):
            event.then(start.check, self._view, start.outputs, **IN_BACKGROUND)

    def restore_after_jumps(self, app: gr.Blocks) -> None:
        """Show the saved tab and settings when the window loads, and when an action has changed them."""
        history_clicked = self._history.job_list.select(self._on_history_click)
        outputs = [self._tab_bar, self._view, *self._settings.inputs]
        for listen in (app.load, self._start.job_started.success, history_clicked.success):
            restored = listen(self._restore, None, outputs, **IN_BACKGROUND)
            # The style sheet blocks clicks until the body has this class.
            restored.then(None, js='() => document.body.classList.add("ready")')

    def connect_buttons(self) -> None:
        data = self._data
        settings = self._settings
        data.next_button.click(lambda: gr.Tabs(selected="settings"), None, self._tab_bar, **IN_BACKGROUND)
        settings.next_button.click(lambda: gr.Tabs(selected="start"), None, self._tab_bar, **IN_BACKGROUND)

        demo_inputs = [self._view, self._start.check_requests]
        self._demo_button.click(_open_demo, demo_inputs, [self._tab_bar, *demo_inputs], **IN_BACKGROUND)

        kind_chosen = data.kind.input(settings.choose_kind, data.kind, settings.inputs, **IN_BACKGROUND)
        kind_chosen.then(data.show, None, data.outputs, concurrency_id=data.QUEUE, **IN_BACKGROUND)

    def _remember_tab(self, name: str, view: str | None) -> str | None:
        """Save which tab is open, and return the window's new view."""
        is_loading = view is None
        is_opening_demo = view == DEMO and name == "start"
        if is_loading or is_opening_demo:
            return view
        with self._state.editing() as saved:
            saved.tab = name
        return name

    def _restore(self) -> list[Any]:
        tab = self._state.saved.tab
        return [gr.Tabs(selected=tab), tab, *self._settings.restore()]

    @show_errors
    def _on_history_click(self, event: gr.EventData) -> None:
        if event.action == "reuse":
            self._state.reuse_job(event.job)
        else:
            self._job.open(event.job)


def _open_demo(view: str | None, check_requests: int) -> list[Any]:
    # If the Start tab is open already, selecting it fires no event, so the check has to be requested.
    if view in ("start", DEMO):
        check_requests += 1
    return [gr.Tabs(selected="start"), DEMO, check_requests]
