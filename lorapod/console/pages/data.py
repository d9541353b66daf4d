"""Data: adding files, seeing them as they will be cropped, and editing captions."""

import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gradio as gr

from lorapod.console.dataset import BEFORE, PICTURES, is_packed
from lorapod.console.dataset_scan import Survey, survey
from lorapod.console.render import cause, html, panel, telling_errors
from lorapod.console.state import ConsoleState
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.urls import is_link
from lorapod.data.items import Item
from lorapod.models import MODELS
from lorapod.report import thumbnails
from lorapod.report.dataset_grid import MOST_TILES, Tile, tile_of

KINDS = {"image": "A person, object or style", "video": "A video look or motion", "edit": "An edit"}
_DRAWING_SECONDS = 30
_SHAPING = ("dataset_path", "control_path", "resolution", "num_frames")  # the params that decide what is shown


@dataclass
class _Entry:
    name: str
    problem: str = ""  # why it is left out
    caption: str = ""
    notes: list[str] = field(default_factory=list)
    tile: Tile | None = None


class DataPage:
    def __init__(self, desk: ConsoleState) -> None:
        self._desk, self._items = desk, dict[str, Item]()
        self.kind = gr.Radio([(label, kind) for kind, label in KINDS.items()], label="What do you want to teach?")
        with gr.Row():
            before = gr.File(
                label="Before: the same file names", file_count="multiple", visible=False, height=170, min_width=280
            )
            pictures = gr.File(
                label="Photos, clips, captions or a zip", file_count="multiple", height=170, min_width=280
            )
        with gr.Row(elem_classes="beside"):
            link = gr.Textbox(
                label="Or a link", max_lines=1, placeholder="https://…/photos.zip, s3://… or hf://…", scale=1
            )
            fetch = gr.Button("Add link", scale=0, min_width=100, size="md")
        self._tiles = panel(elem_id="tiles", js_on_load=html("tiles.js"))
        self.switches = {
            "write_captions": gr.Checkbox(label="Have the missing captions written when the job starts"),
            "skip_bad_files": gr.Checkbox(label="Leave out files that cannot be trained"),
        }
        self.next = gr.Button("Next: settings", variant="primary")
        self.outputs = [self._tiles, self.kind, before, pictures, self.switches["write_captions"]]

        in_turn: dict[str, Any] = {"concurrency_id": "dataset", "trigger_mode": "multiple"}
        pictures.upload(lambda files: self._upload(files, PICTURES), pictures, self.outputs, **in_turn)
        before.upload(lambda files: self._upload(files, BEFORE), before, self.outputs, **in_turn)
        gr.on([fetch.click, link.submit], self._add_link, link, [*self.outputs, link], concurrency_id="dataset")
        self._tiles.edit(self._set_caption, show_progress="hidden", **in_turn)
        self._tiles.select(self._act, None, self.outputs, show_progress="hidden", **in_turn)

    def show(self, problems: tuple[str, ...] = (), page: int = 0) -> list[Any]:
        model, found = MODELS[self._desk.kept.form.model], None
        try:
            found = self._survey()
        except JobError as error:
            problems += (cause(error),)
        entries = self._entries(found)
        pages = math.ceil(len(entries) / MOST_TILES)
        page = max(0, min(page, pages - 1))
        shown = entries[page * MOST_TILES :][:MOST_TILES]
        for entry in shown:
            if found and (item := self._items.get(entry.name)):
                entry.tile = tile_of(model, found.job.process, found.dataset, item)
        tiles = [entry.tile for entry in shown if entry.tile]
        thumbnails.draw([each for tile in tiles for each in (tile.picture, *tile.beside.values())], _DRAWING_SECONDS)
        left_out = sum(bool(entry.problem) for entry in entries)
        facts = {"count": len(self._items), "left_out": left_out, "page": page, "pages": pages}
        text, is_edit = html("tiles", model=model, entries=shown, problems=problems, **facts), model.kind == "edit"
        label = "After: the results, and their instructions" if is_edit else "Photos, clips, captions or a zip"
        files = [gr.update(value=None, visible=is_edit), gr.update(value=None, label=label)]
        return [text, model.kind, *files, gr.update(visible=not is_edit)]

    def _survey(self) -> Survey | None:
        with self._desk.lock:
            self._items = {}
            if not self._desk.collection.files(PICTURES):
                return None
            request = self._desk.request()
            params = {key: value for key, value in request["params"].items() if key in _SHAPING}
            found = survey(self._desk.client().services.settings, {"model": request["model"], "params": params})
            self._items = {item.name: item for item in found.dataset.items}
            return found

    def _entries(self, found: Survey | None) -> list[_Entry]:
        """Those with a problem first."""
        if found is None:
            root = self._desk.collection.folder
            return [_Entry(str(Path(*path.relative_to(root).parts[1:]))) for path in self._desk.collection.files()]
        redactor, dataset = Redactor(), found.dataset
        entries = [
            _Entry(each["file"], f"{each['reason'][:1].upper()}{each['reason'][1:]}.")
            for each in dataset.skipped
            if each["file"] not in dataset.missing_files
        ]
        for item in dataset.items:
            caption = redactor.text(item.caption) if redactor.finds_secret(item.caption) else item.caption
            entries.append(_Entry(item.name, caption=caption, notes=list(dataset.notes.get(item.name, ()))))
        return entries

    def _upload(self, files: list[str] | None, part: str) -> list[Any]:
        loose = [file for file in files or [] if not is_packed(Path(file))]
        drops = [*([loose] if loose else []), *([file] for file in files or [] if file not in loose)]
        problems = tuple(filter(None, (self._add(drop, part) for drop in drops)))
        for file in files or []:
            Path(file).unlink(missing_ok=True)
        return self.show(problems)

    def _add_link(self, link: str) -> list[Any]:
        is_link_given = is_link(link := link.strip())
        problem = (
            self._add([link], PICTURES)
            if is_link_given
            else "That is no link: it must start with https://, s3:// or hf://."
        )
        return [*self.show((problem,) if problem else ()), gr.skip() if problem else ""]

    def _add(self, sources: list[str], part: str) -> str | None:
        """The problem, if there is one."""
        source = sources[0]
        is_all = is_link(source) and not self._desk.collection.files()
        try:
            if is_link(source) or is_packed(Path(source)):
                self._desk.collection.add(source, part)
            else:
                self._desk.collection.add_files({Path(Path(each).name): Path(each) for each in sources}, part)
        except (JobError, OSError, shutil.Error) as error:
            return cause(error)
        with self._desk.editing() as kept:
            kept.link = source if is_all and Redactor().text(source) == source else None
        return None

    @telling_errors
    def _set_caption(self, event: gr.EventData) -> None:
        with self._desk.editing() as kept:
            self._desk.collection.set_caption(self._item(event.file), event.caption)
            kept.link = None

    @telling_errors
    def _act(self, event: gr.EventData) -> list[Any]:
        with self._desk.editing() as kept:
            if event.action == "clear":
                self._desk.collection.clear()
            elif event.action == "remove":
                self._desk.collection.remove(event.file, self._items.get(event.file))
            kept.link = kept.link if event.action == "page" else None
        return self.show(page=int(event.page))

    def _item(self, name: str) -> Item:
        if name not in self._items:  # the page is older than this process
            self._survey()
        if name not in self._items:
            raise JobError("dataset", f"{name} is no longer in the dataset: reload the page.")
        return self._items[name]
