"""The Data tab, where the user adds files, sees them as they will be cropped, and edits their captions."""

import functools
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gradio as gr

from lorapod.console.dataset import BEFORE, PICTURES, is_packed
from lorapod.console.dataset_scan import ConsoleScan, scan_first_dataset
from lorapod.console.render import error_message, html, panel, show_errors
from lorapod.console.state import ConsoleState
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.urls import is_link
from lorapod.data.items import Item
from lorapod.data.walk import plain_name
from lorapod.models import MODELS, Model
from lorapod.report import thumbnails
from lorapod.report.dataset_grid import MAX_TILES, Tile, tile_of

_KIND_CHOICES = [("A person, object or style", "image"), ("A video look or motion", "video"), ("An edit", "edit")]
_UPLOAD_LABEL = "Photos, clips, captions or a zip"
_EDIT_UPLOAD_LABEL = "'After' images and their captions"
_THUMBNAIL_SECONDS = 30
# Only these params change what the tab shows. The scan gets no others, so a mistake in one cannot hide the images.
_SCAN_PARAMS = ("dataset_path", "control_path", "resolution", "num_frames")


@dataclass
class _GridEntry:
    """One file in the grid of images."""

    name: str
    problem: str = ""  # why it is left out of training
    caption: str = ""
    video: str | None = None  # for a clip that is cut from a longer video: that file's name
    notes: list[str] = field(default_factory=list)
    tile: Tile | None = None  # made only for the page that is shown


class DataPage:
    # The page is also drawn in this queue. Otherwise a slow drawing could replace that of a later change.
    QUEUE = "dataset"

    def __init__(self, state: ConsoleState) -> None:
        self._state = state
        self._items: dict[str, Item] = {}  # from the latest scan, by name

        self.kind = gr.Radio(_KIND_CHOICES, label="What do you want to teach?")
        with gr.Row():
            before_upload = gr.File(
                label="'Before' images, with the same file names",
                file_count="multiple",
                visible=False,
                height=170,
                min_width=280,
            )
            picture_upload = gr.File(label=_UPLOAD_LABEL, file_count="multiple", height=170, min_width=280)
        with gr.Row(elem_classes="beside"):
            link_box = gr.Textbox(
                label="Or add files from a link",
                max_lines=1,
                placeholder="https://…/photos.zip, s3://… or hf://…",
                scale=1,
            )
            link_button = gr.Button("Add link", scale=0, min_width=100, size="md")
        grid = panel(elem_id="tiles", js_on_load=html("tiles.js"))
        # These are shown here, but they are fields of the settings form.
        self.checkboxes = {
            "write_captions": gr.Checkbox(label="Generate the missing captions when the job starts"),
            "skip_bad_files": gr.Checkbox(label="Leave out files that cannot be used for training"),
        }
        self.next_button = gr.Button("Next: settings", variant="primary")
        self.outputs = [grid, self.kind, before_upload, picture_upload, self.checkboxes["write_captions"]]

        # Changes to the dataset run one at a time, and none is dropped.
        queued: dict[str, Any] = {"concurrency_id": self.QUEUE, "trigger_mode": "multiple"}
        picture_upload.upload(lambda files: self._add_uploads(files, PICTURES), picture_upload, self.outputs, **queued)
        before_upload.upload(lambda files: self._add_uploads(files, BEFORE), before_upload, self.outputs, **queued)
        link_triggers = [link_button.click, link_box.submit]
        gr.on(link_triggers, self._add_link, link_box, [*self.outputs, link_box], concurrency_id=self.QUEUE)
        # The script in console-tiles.js.jinja fires these two events.
        grid.edit(self._on_caption_edit, show_progress="hidden", **queued)
        grid.select(self._on_grid_button, None, self.outputs, show_progress="hidden", **queued)

    def show(self, problems: Sequence[str] = (), page: int = 0) -> list[Any]:
        model = MODELS[self._state.saved.form.model]
        kind = self._state.saved.kind
        is_edit = kind == "edit"
        return [
            self._render_grid(model, problems, page),
            kind,
            gr.update(value=None, visible=is_edit),
            gr.update(value=None, label=_EDIT_UPLOAD_LABEL if is_edit else _UPLOAD_LABEL),
            gr.update(visible=not is_edit),
        ]

    def _render_grid(self, model: Model, problems: Sequence[str], page: int) -> str:
        try:
            scan = self._scan()
        except JobError as error:
            scan = None
            problems = [*problems, error_message(error)]
        entries = _scanned_entries(scan) if scan else self._unscanned_entries()

        page_count = math.ceil(len(entries) / MAX_TILES)
        page = max(0, min(page, page_count - 1))
        page_entries = entries[page * MAX_TILES : (page + 1) * MAX_TILES]
        if scan:
            self._add_tiles(page_entries, model, scan)
        return html(
            "tiles",
            model=model,
            kind="edit" if scan and scan.dataset.has_pairs else self._state.saved.kind,
            entries=page_entries,
            problems=problems,
            count=len(self._items),
            left_out=sum(1 for entry in entries if entry.problem),
            page=page,
            pages=page_count,
        )

    def _scan(self) -> ConsoleScan | None:
        """Scan the dataset, and remember its items. Return None if it has no images."""
        with self._state.lock:
            self._items = {}
            if not self._state.dataset.files(PICTURES):
                return None
            request = self._state.request()
            params = {key: value for key, value in request["params"].items() if key in _SCAN_PARAMS}
            settings = self._state.client().services.settings
            scan = scan_first_dataset(settings, {"model": request["model"], "params": params})
            self._items = {item.name: item for item in scan.dataset.items}
            return scan

    def _unscanned_entries(self) -> list[_GridEntry]:
        """List the files by name alone, so that the user can still remove those of a dataset that cannot be scanned."""
        dataset = self._state.dataset
        entries = []
        for path in dataset.files():
            _part, *names = path.relative_to(dataset.folder).parts
            entries.append(_GridEntry(plain_name("/".join(names))))
        return entries

    def _add_tiles(self, entries: list[_GridEntry], model: Model, scan: ConsoleScan) -> None:
        pictures = []
        for entry in entries:
            item = self._items.get(entry.name)
            if item:
                entry.tile = tile_of(model, scan.job.process, scan.dataset, item)
                pictures += [entry.tile.picture, *entry.tile.beside.values()]
        thumbnails.render_all(pictures, _THUMBNAIL_SECONDS)

    def _add_uploads(self, uploads: list[str] | None, part: str) -> list[Any]:
        """Add the loose files together, and each archive by itself, so that a bad archive does not block the rest."""
        dataset = self._state.dataset
        paths = [Path(upload) for upload in uploads or []]
        archives = [path for path in paths if is_packed(path)]
        loose_files = {Path(path.name): path for path in paths if path not in archives}

        problems = []
        if loose_files:
            problems += self._try_adding(functools.partial(dataset.add_files, loose_files, part))
        for archive in archives:
            problems += self._try_adding(functools.partial(dataset.add, str(archive), part))
        for path in paths:
            path.unlink(missing_ok=True)
        return self.show(problems)

    def _add_link(self, link: str) -> list[Any]:
        dataset = self._state.dataset
        link = link.strip()
        if is_link(link):
            is_whole_dataset = not dataset.files()
            holds_secret = Redactor().text(link) != link
            link_to_save = link if is_whole_dataset and not holds_secret else None
            problems = self._try_adding(functools.partial(dataset.add, link, PICTURES), link_to_save)
        else:
            problems = ["This is not a link. A link must start with https://, s3:// or hf://."]
        link_box_value = gr.skip() if problems else ""  # a link that has failed stays, to be corrected
        return [*self.show(problems), link_box_value]

    def _try_adding(self, add: Callable[[], None], link_to_save: str | None = None) -> list[str]:
        """Call a function that adds files to the dataset. Return its error message in a list, or an empty list."""
        try:
            add()
        except (JobError, OSError, shutil.Error) as error:
            return [error_message(error)]
        with self._state.editing() as saved:
            saved.link = link_to_save
        return []

    @show_errors
    def _on_caption_edit(self, event: gr.EventData) -> None:
        with self._state.editing() as saved:
            self._state.dataset.set_caption(self._item_named(event.file), event.caption)
            saved.link = None

    @show_errors
    def _on_grid_button(self, event: gr.EventData) -> list[Any]:
        with self._state.editing() as saved:
            if event.action == "clear":
                self._state.dataset.clear()
            elif event.action == "remove":
                self._state.dataset.remove(event.file, self._items.get(event.file))
            if event.action != "page":
                saved.link = None
        return self.show(page=int(event.page))

    def _item_named(self, name: str) -> Item:
        if name not in self._items:  # the console may have been restarted since the browser loaded the page
            self._scan()
        if name not in self._items:
            raise JobError("dataset", f"{name} is no longer in the dataset. Reload the page.")
        return self._items[name]


def _scanned_entries(scan: ConsoleScan) -> list[_GridEntry]:
    """List the files that cannot be trained, and then the items that can."""
    dataset = scan.dataset
    entries = []
    for skipped in dataset.skipped:
        if skipped["file"] not in dataset.missing_files:
            reason = skipped["reason"]
            entries.append(_GridEntry(skipped["file"], problem=f"{reason[:1].upper()}{reason[1:]}."))

    for item in dataset.items:
        notes = list(dataset.notes.get(item.name, ()))
        entries.append(_GridEntry(item.name, caption=item.caption, video=item.video, notes=notes))
    return entries
