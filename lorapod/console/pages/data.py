"""The Data page. Its tiles are patched by their items' ids, so no change moves or replaces a caption's field."""

import collections
import math
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Form
from fastapi.responses import HTMLResponse
from pydantic import BaseModel

from lorapod.console.dataset.record import MOST_REPEATS, DatasetConcept, DatasetRecord
from lorapod.console.dataset_view import ItemView, item_view, still_url
from lorapod.console.form import LABEL_BY_FIELD
from lorapod.console.pages.data_captions import caption_status
from lorapod.console.render import Update, html, page
from lorapod.console.state import State, TabId
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.typed_values import typed_number
from lorapod.core.units import format_count
from lorapod.models.choice import GOALS

router = APIRouter(prefix="/data")

PAGE_SIZE = 240
_Text = Annotated[str, Form()]
_ConceptField = Annotated[Literal["name", "trigger_word", "default_caption", "repeats", "is_reg"], Form()]


class DatasetUpdate(Update):
    """The answer to a change of the dataset, after which data.js asks for the tiles again."""

    changed: str = ""  # what was done, as a sentence
    undo: str | None = None
    removed: str | None = None  # the id of an item whose tile can go at once


class TileContent(BaseModel):
    id: str
    html: str  # with empty fields
    captions: dict[str, str]  # by a clip's window, and the item's own by ""


class TilesUpdate(Update):
    tiles: list[TileContent]
    choices: dict[str, str | bool]  # the settings that this page shows, by their names
    is_busy: bool  # whether it will change without the user


class SavedCaption(Update):
    caption: str


def concept_url(concept: str, page_number: int = 1) -> str:
    return "/data?" + urlencode({"concept": concept} | ({"page_number": page_number} if page_number > 1 else {}))


@router.get("")
def data_page(state: State, concept: str = "", page_number: int = 1) -> HTMLResponse:
    record = state.dataset.record
    return page(
        "data/page",
        concept=_open_concept(record, concept),
        has_concepts=len(record.concepts) > 1,
        page_number=page_number,
        notice=state.dataset.notice,
        goals=GOALS,
        labels=LABEL_BY_FIELD,
    )


@router.get("/tiles")
def show_tiles(state: State, tab: TabId, concept: str = "", page_number: int = 1) -> TilesUpdate:
    record = state.dataset.record
    draft = state.drafts.of(tab)
    config = draft.dataset_config(state.dataset)
    chosen = _open_concept(record, concept)
    items = [item for item in record.items if item.concept == chosen.id]
    page_count = max(1, math.ceil(len(items) / PAGE_SIZE))
    page_number = max(1, min(page_number, page_count))
    model = draft.model
    is_edit = draft.kind == "edit"
    views = [
        item_view(item, state.trained_parts.of(item, model, config), config, is_edit=is_edit)
        for item in items[(page_number - 1) * PAGE_SIZE : page_number * PAGE_SIZE]
    ]
    values: dict[str, Any] = {
        "record": record,
        "draft": draft,
        "is_edit": is_edit,
        "concepts": record.concepts,
        "concept": chosen,
        "items": items,
        "counts": collections.Counter(item.concept for item in record.items),
        "left_out": sum(bool(view.problem) for view in views),
        "page_number": page_number,
        "page_count": page_count,
        "concept_url": concept_url,
        "still_url": still_url,
        "format_count": format_count,
        "masked": Redactor().text,  # Making one for each tile would take longer than the rest.
    }
    progress = state.captions.progress
    fragments = {part: html(f"data/{part}", **values).strip() for part in ("concepts", "summary", "pages", "waiting")}
    return TilesUpdate(
        fragments=fragments | caption_status(progress),
        tiles=[_tile(view, values) for view in views],
        choices={"kind": draft.kind} | draft.form.model_dump(include={"write_captions", "skip_bad_files"}),
        is_busy=progress.phase is not None or any(view.is_being_read for view in views),
    )


@router.post("/items/{item_id}/caption")
def save_caption(state: State, item_id: str, caption: _Text = "", window: _Text = "") -> SavedCaption:
    item = state.dataset.set_caption(item_id, caption, window=window)
    return SavedCaption(caption=item.window_captions[window] if window else item.caption)


@router.post("/items/{item_id}/remove")
def remove_item(state: State, item_id: str) -> DatasetUpdate:
    name = state.dataset.item(item_id).name
    return DatasetUpdate(changed=f"Removed {name}.", undo=state.dataset.remove([item_id]), removed=item_id)


@router.post("/items/{item_id}/move")
def move_item(state: State, item_id: str, concept: _Text) -> DatasetUpdate:
    name = state.dataset.item(item_id).name
    undo = state.dataset.move([item_id], concept)
    return DatasetUpdate(changed=f"Moved {name} to {_open_concept(state.dataset.record, concept).name}.", undo=undo)


@router.post("/waiting/{waiting_id}/remove")
def remove_waiting(state: State, waiting_id: str) -> DatasetUpdate:
    return DatasetUpdate(changed="Removed a file that was waiting.", undo=state.dataset.remove([waiting_id]))


@router.post("/waiting/{waiting_id}/use")
def use_waiting(state: State, waiting_id: str, item: _Text = "") -> DatasetUpdate:
    if not item:
        raise JobError("dataset", "Choose the picture that it belongs to.")
    undo = state.dataset.use_waiting(waiting_id, item)
    return DatasetUpdate(changed=f"It now belongs to {state.dataset.item(item).name}.", undo=undo)


@router.post("/clear")
def clear(state: State) -> DatasetUpdate:
    has_concepts = state.dataset.record.concepts != DatasetRecord().concepts
    undo = state.dataset.clear()
    return DatasetUpdate(changed="Removed everything.", undo=undo, redirect="/data" if has_concepts else None)


@router.post("/undo")
def undo_change(state: State, token: _Text) -> DatasetUpdate:
    concepts = state.dataset.record.concepts
    state.dataset.undo(token)
    return DatasetUpdate(reload=concepts != state.dataset.record.concepts)


@router.post("/concepts")
def add_concept(state: State) -> DatasetUpdate:
    concept = DatasetConcept(name=f"Concept {len(state.dataset.record.concepts) + 1}")
    state.dataset.save_concept(concept)
    return DatasetUpdate(redirect=concept_url(concept.id))


@router.post("/concepts/{concept_id}")
def save_concept_field(state: State, concept_id: str, field: _ConceptField, value: _Text = "") -> DatasetUpdate:
    concept = _open_concept(state.dataset.record, concept_id)
    if concept.id != concept_id:
        raise JobError("dataset", "This concept has been removed. Reload the page.")
    parsed: Any = value == "true" if field == "is_reg" else value
    if field == "repeats":
        parsed = typed_number(value)
        if parsed == "":
            parsed = None
        elif not (isinstance(parsed, int) and 1 <= parsed <= MOST_REPEATS):
            raise JobError("dataset", f'"Repeats" must be a whole number from 1 to {MOST_REPEATS:,}.')
    state.dataset.save_concept(concept.changed(**{field: parsed}))
    return DatasetUpdate()


@router.post("/concepts/{concept_id}/remove")
def remove_concept(state: State, concept_id: str) -> DatasetUpdate:
    undo = state.dataset.remove_concept(concept_id)
    return DatasetUpdate(changed="Removed the concept and its pictures.", undo=undo, redirect="/data")


def _open_concept(record: DatasetRecord, concept_id: str) -> DatasetConcept:
    return next((concept for concept in record.concepts if concept.id == concept_id), record.concepts[0])


def _tile(view: ItemView, values: dict[str, Any]) -> TileContent:
    item = view.item
    text = html("data/tile", view=view, **values)
    return TileContent(id=item.id, html=text, captions=item.window_captions | {"": item.caption})
