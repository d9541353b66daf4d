"""Taking back one change of the dataset, and none of those that were made since."""

from typing import TypeVar

from lorapod.console.dataset.record import DatasetRecord, ListEntry

_Entry = TypeVar("_Entry", bound=ListEntry)


def undone(now: DatasetRecord, before: DatasetRecord, after: DatasetRecord) -> DatasetRecord:
    """Return `now` without the change that led from `before` to `after`."""
    if now == after:
        return before
    items = _reverted(now.items, before.items, after.items)
    concepts = {concept.id: concept for concept in _reverted(now.concepts, before.concepts, after.concepts)}
    needed = {item.concept for item in items}
    for concept in (*now.concepts, *before.concepts):
        if concept.id in needed:
            concepts.setdefault(concept.id, concept)
    waiting = _reverted(now.waiting, before.waiting, after.waiting)
    return DatasetRecord(items=items, concepts=tuple(concepts.values()) or before.concepts, waiting=waiting)


def _reverted(now: tuple[_Entry, ...], before: tuple[_Entry, ...], after: tuple[_Entry, ...]) -> tuple[_Entry, ...]:
    old = {entry.id: entry for entry in before}
    new = {entry.id: entry for entry in after}
    entries = []
    for entry in now:
        if entry.id in old and entry.id in new:
            untouched = (field for field, value in entry if value == getattr(new[entry.id], field))
            entries.append(entry.changed(**{field: getattr(old[entry.id], field) for field in untouched}))
        elif entry != new.get(entry.id):  # What the change added stays only if it was edited since.
            entries.append(entry)

    ids = [entry.id for entry in entries]
    place = 0
    for entry in before:
        if entry.id in ids:
            place = ids.index(entry.id) + 1
        elif entry.id not in new:
            entries.insert(place, entry)
            ids.insert(place, entry.id)
            place += 1
    return tuple(entries)
