"""Merging an upload that has been read into the dataset's list."""

import collections

from lorapod.console.dataset.file_store import DatasetFiles
from lorapod.console.dataset.late_files import LateFiles
from lorapod.console.dataset.reading import ReadUpload, short_stem
from lorapod.console.dataset.record import DatasetConcept, DatasetItem, DatasetRecord
from lorapod.console.dataset.report import FileFate, UploadReport


def merged(record: DatasetRecord, upload: ReadUpload, files: DatasetFiles, report: UploadReport) -> DatasetRecord:
    """Return the record with the upload in it, and add to `report` what became of each file."""
    concepts = {concept.id: concept for concept in record.concepts}
    chosen = concepts.get(upload.concept, record.concepts[0])  # It may have been removed during the upload.
    report.lines += upload.report.lines
    report.notes += upload.report.notes
    items = {item.id: item for item in record.items}
    unclaimed = collections.defaultdict(list)  # earlier items, by their content or else by their name
    for item in record.items:
        unclaimed[item.file.digest].append(item)
        if item.file.problem:
            unclaimed[short_stem(item.name)].append(item)

    added = set()
    for new in upload.items:
        new = _in_concept(new, chosen, concepts)
        old = _same_picture(new, unclaimed[new.file.digest]) or _damaged_copy(new, unclaimed[short_stem(new.name)])
        if old:
            for key in (old.file.digest, short_stem(old.name)):
                unclaimed[key] = [item for item in unclaimed[key] if item is not old]
            items[old.id] = _renewed(old, new, concepts[old.concept], report)
            continue
        items[new.id] = new
        added.add(new.id)
        if new.file.problem:
            report.say(new.name, FileFate.DAMAGED, f"the file {new.file.problem}")
        else:
            report.say(new.name, FileFate.ADDED)

    fresh = [entry.changed(concept=chosen.id) for entry in upload.loose]
    waiting = LateFiles(items, added, files, report).settle(record.waiting, fresh)
    return record.changed(items=tuple(items.values()), concepts=tuple(concepts.values()), waiting=waiting)


def _in_concept(item: DatasetItem, chosen: DatasetConcept, concepts: dict[str, DatasetConcept]) -> DatasetItem:
    """Put an item into the chosen concept, or into one for regularisation if its layout says so."""
    keys = dict(item.layout.keys)
    concept = chosen
    if keys.pop("is_reg", False) and not chosen.is_reg:
        existing = (each for each in concepts.values() if each.is_reg)
        concept = next(existing, DatasetConcept(name="Regularisation", is_reg=True))
        concepts[concept.id] = concept
    return item.changed(concept=concept.id, layout=item.layout.model_copy(update={"keys": keys}))


def _same_picture(new: DatasetItem, same_content: list[DatasetItem]) -> DatasetItem | None:
    """Find the item that this one repeats. One result may be the 'after' of several pairs."""

    def is_same(old: DatasetItem) -> bool:
        if old.name == new.name:
            return True
        controls = [[control.digest for control in item.controls] for item in (old, new)]
        return not new.file.problem and (not all(controls) or controls[0] == controls[1])

    return min(filter(is_same, same_content), key=lambda old: old.name != new.name, default=None)


def _damaged_copy(new: DatasetItem, damaged: list[DatasetItem]) -> DatasetItem | None:
    matches = [old for old in damaged if old.name == new.name] or [old for old in damaged if old.concept == new.concept]
    return matches[0] if len(matches) == 1 and not new.file.problem else None


def _renewed(old: DatasetItem, new: DatasetItem, concept: DatasetConcept, report: UploadReport) -> DatasetItem:
    item = old.changed(controls=new.controls or old.controls, mask=new.mask or old.mask)
    changes = []
    if old.file.digest != new.file.digest:
        item = item.changed(file=new.file)
        changes.append("It replaces the damaged file.")
    if [file.digest for file in old.controls] not in ([], [file.digest for file in item.controls]):
        changes.append("It has a new 'before' image.")
    if old.mask and new.mask and old.mask.digest != new.mask.digest:
        changes.append("It has a new mask.")
    if new.caption not in ("", old.uploaded_caption):
        item = item.changed(caption=new.caption, uploaded_caption=new.caption)
        if old.caption not in ("", new.caption):
            changes.append(f"Its caption was: {old.caption}")
    if changes:
        report.say(new.name, FileFate.REPLACED, " ".join(changes))
    elif old.concept != new.concept:
        report.say(new.name, FileFate.ALREADY_THERE, f"it is in {concept.name}")
    else:
        report.say(new.name, FileFate.ALREADY_THERE, "" if old.name == new.name else f"it is the same as {old.name}")
    return item
