"""The user's edits, each of which names what it changes. None of them reads a file."""

from collections.abc import Collection

from lorapod.console.dataset.record import DatasetConcept, DatasetItem, DatasetRecord
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.core.unicode import replace_invalid
from lorapod.data.captions.caption_files import tidy_caption
from lorapod.data.captions.text import decode_text
from lorapod.data.windows import window_of


def find_item(record: DatasetRecord, item_id: str) -> DatasetItem:
    for item in record.items:
        if item.id == item_id:
            return item
    raise JobError("dataset", "That picture has been removed.")


def with_caption(record: DatasetRecord, item_id: str, text: str, window: str, *, only_if_empty: bool) -> DatasetRecord:
    item = find_item(record, item_id)
    if only_if_empty and (item.caption or item.window_captions.get(window)):
        return record
    caption = _as_trained(text)
    if not window:
        return record.with_item(item.changed(caption=caption))
    if window_of(f"clip{window}") != ("clip", window):
        raise JobError("dataset", "The clip has no such part. Reload the page.")
    return record.with_item(item.changed(window_captions=item.window_captions | {window: caption}))


def _as_trained(text: str) -> str:
    """Return a caption as a job will read it, and refuse one that a job would refuse."""
    data = replace_invalid(text).encode()
    most_bytes = Settings.from_env().limits.caption_bytes
    if len(data) > most_bytes:
        raise JobError("dataset", f"The caption is over the limit of {most_bytes / 1024:,.0f} KB. Shorten it.")
    try:
        text, _ = decode_text(data)
    except ValueError:
        raise JobError("dataset", "The caption has invisible control characters. Type it again.") from None
    return Redactor().caption(tidy_caption(text.strip()))


def without(record: DatasetRecord, ids: Collection[str]) -> DatasetRecord:
    return record.changed(
        items=tuple(item for item in record.items if item.id not in ids),
        waiting=tuple(entry for entry in record.waiting if entry.id not in ids),
    )


def moved(record: DatasetRecord, item_ids: Collection[str], concept: str) -> DatasetRecord:
    if all(each.id != concept for each in record.concepts):
        raise JobError("dataset", "That concept has been removed. Choose another.")
    items = (item.changed(concept=concept) if item.id in item_ids else item for item in record.items)
    return record.changed(items=tuple(items))


def with_partner(record: DatasetRecord, waiting_id: str, item_id: str) -> DatasetRecord:
    item = find_item(record, item_id)
    entry = next((each for each in record.waiting if each.id == waiting_id and each.role != "caption"), None)
    if entry is None:
        raise JobError("dataset", "That image is no longer waiting. Add it again.")
    item = item.changed(mask=entry.file) if entry.role == "mask" else item.changed(controls=(entry.file,))
    return without(record.with_item(item), [waiting_id])


def with_concept(record: DatasetRecord, concept: DatasetConcept) -> DatasetRecord:
    concept = concept.changed(**{key: value.strip() for key, value in concept if isinstance(value, str)})
    if not concept.name:
        raise JobError("dataset", "Give the concept a name.")
    if concept.is_reg and concept.trigger_word:
        raise JobError("dataset", "Regularisation pictures have no trigger word. Clear it.")
    if Redactor().contains_secret(concept.model_dump_json(exclude={"id"})):
        raise JobError("dataset", "The concept holds a token or key. Remove it.")
    concepts = {each.id: each for each in record.concepts} | {concept.id: concept}
    return record.changed(concepts=tuple(concepts.values()))


def without_concept(record: DatasetRecord, concept: str) -> DatasetRecord:
    concepts = tuple(each for each in record.concepts if each.id != concept)
    ids = {item.id for item in record.items if item.concept == concept}
    ids |= {entry.id for entry in record.waiting if entry.concept == concept}
    return without(record, ids).changed(concepts=concepts or DatasetRecord().concepts)
