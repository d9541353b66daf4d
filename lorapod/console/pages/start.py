"""Start: the checklist, the quote, and the only button that begins a job."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dotenv
import gradio as gr

from lorapod.client import Offer
from lorapod.client.display import offer_rows, quote_in_words
from lorapod.client.doctor import Check
from lorapod.client.home import home_folder, read_env_files
from lorapod.console.dataset import PICTURES
from lorapod.console.render import cause, html, panel, telling_errors
from lorapod.console.state import ConsoleState
from lorapod.core.errors import JobError
from lorapod.demo.request import write_demo

DEMO = "demo"  # has this tab to itself, and leaves the user's own settings alone
_KEYS = {"RUNPOD_API_KEY": "RunPod API key", "HF_TOKEN": "Hugging Face token"}


class StartPage:
    def __init__(self, desk: ConsoleState, place: gr.State) -> None:
        self._desk, offer, checklist = desk, gr.State(None), panel(elem_id="checklist")
        with gr.Row():
            button = gr.Button("Start", variant="primary", interactive=False, scale=3, elem_id="start")
            again = gr.Button("Check again", scale=1)
        with gr.Accordion("Set a key", open=False):
            panel(value=html("foot", text=f"It is kept in {home_folder() / '.env'}, and never shown again."))
            with gr.Row():
                keys = [gr.Textbox(label=label, info=name, type="password") for name, label in _KEYS.items()]
            save = gr.Button("Save and check again")
        self.outputs, self.visits = [checklist, button, offer], gr.State(0)  # a change in it asks for a check
        self.again = gr.on([again.click, save.click], self._keep_keys, keys, keys)
        self.started = button.click(self._start, [offer, place], [button, offer])

    def wait(self) -> list[Any]:
        return [html("checklist", checks=None), gr.update(interactive=False), None]

    def check(self, place: str | None) -> Iterator[list[Any]]:
        yield self.wait()
        checks, offer, asked = list[Check](), None, None
        try:
            read_env_files()
            request, where = self._demo() if place == DEMO else self._request()
            asked = DEMO if place == DEMO else (request, where)
            with ThreadPoolExecutor() as pool:
                asking = pool.submit(self._desk.client().prepare, request, **where)
                checks = self._desk.client().check(request, **where)
                offer = asking.result()
        except Exception as error:
            if not any(check.state == "failed" and check.text == cause(error) for check in checks):
                checks.append(Check("Data and settings", "failed", cause(error)))
        is_ready = offer is not None and all(check.state != "failed" for check in checks)
        rows = {
            label: text
            for label, text in (offer_rows(offer) if offer else {}).items()
            if label not in ("Quote", "Output")
        }
        facts = {"offer": offer, "rows": rows, "quote": offer and quote_in_words(offer.quote), "is_ready": is_ready}
        text = html("checklist", checks=checks, is_demo=place == DEMO, **facts)
        yield [text, gr.update(interactive=is_ready), (offer, asked) if is_ready else None]

    def _request(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if not self._desk.collection.files(PICTURES):
            raise JobError("dataset", "There are no pictures yet: add some in Data.")
        return self._desk.request(frozen=True), self._desk.kept.form.place() | {"out": self._desk.output}

    def _demo(self) -> tuple[dict[str, Any], dict[str, Any]]:
        with self._desk.lock:
            request = write_demo(self._desk.folder)
        request["params"] |= dict.fromkeys(("output_path", "store"), str(self._desk.output))
        return request, {"out": self._desk.output}

    @telling_errors
    def _start(self, quoted: tuple[Offer, Any] | None, place: str | None) -> list[Any]:
        """A second click finds no offer, and one in another tab finds the job under way."""
        if quoted or self._desk.kept.tab != "job":
            if quoted is None or quoted[1] != (DEMO if place == DEMO else self._request()):
                raise JobError(
                    "invalid_request",
                    "Something has changed since this quote: wait for the new one, or press Check again.",
                )
            job = self._desk.client().submit(quoted[0])
            self._desk.follow(job)
            with self._desk.editing() as kept:
                kept.job, kept.tab = job.id, "job"
                kept.form.name = kept.form.name if place == DEMO else ""  # it is taken now
        return [gr.update(interactive=False), None]

    @telling_errors
    def _keep_keys(self, *typed: str | None) -> list[str]:
        for name, key in zip(_KEYS, ((text or "").strip() for text in typed), strict=True):
            if key and not (key.isascii() and key.isprintable()):
                raise JobError("invalid_request", f"That is no {_KEYS[name]}: paste it again.")
            if key:
                (file := home_folder() / ".env").touch(0o600)
                dotenv.set_key(file, name, key)
                os.environ[name] = key
        return [""] * len(_KEYS)
