"""Matching captions, tables, 'before' images and masks to pictures that came in another upload."""

import collections
import posixpath
from collections.abc import Collection, Sequence

from lorapod.console.dataset.file_store import DatasetFiles
from lorapod.console.dataset.reading import CAPTION_SUFFIXES, short_stem
from lorapod.console.dataset.record import DatasetItem, Role, WaitingFile
from lorapod.console.dataset.report import FileFate, UploadReport
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.data.captions.caption_files import CaptionReader
from lorapod.data.captions.metadata import NO_FILE_NAME, read_sidecar
from lorapod.data.captions.text import decode_text
from lorapod.data.dataset_warnings import name_some
from lorapod.data.layout.matching import loose_matches
from lorapod.data.listing import TABLE_SUFFIXES, Listing
from lorapod.data.pairs import NameIndex, Partners, control_folder_in
from lorapod.data.walk import stem_of
from lorapod.data.windows import window_of

_NO_PICTURE = "no picture has its name yet. It is used when you add one"


class LateFiles:
    """Changes `items` in place. A file that has waited goes only to an item that has just been `added`."""

    def __init__(
        self, items: dict[str, DatasetItem], added: Collection[str], files: DatasetFiles, report: UploadReport
    ) -> None:
        self._items = items
        self._added = added
        self._files = files
        self._report = report
        self._limits = Settings.from_env().limits
        self._redactor = Redactor()
        self._fresh: set[str] = set()
        self._captioned: set[tuple[str, str]] = set()  # each item's id, with a window's start
        self._index = NameIndex((key, item.id) for item in items.values() for key in _keys_of(item.name))

    def settle(self, earlier: Sequence[WaitingFile], fresh: Sequence[WaitingFile]) -> tuple[WaitingFile, ...]:
        """Give each file to its picture, and return those that still wait. The newest comes first."""
        self._fresh = {entry.id for entry in fresh}
        renewed = {(entry.role, entry.concept, entry.file.name) for entry in fresh if not _is_table(entry)}
        contents = {(entry.role, entry.file.name, entry.file.key) for entry in fresh}
        earlier = [
            entry
            for entry in earlier
            if (entry.role, entry.concept, entry.file.name) not in renewed
            and (entry.role, entry.file.name, entry.file.key) not in contents
        ]
        entries = [*fresh, *earlier]
        waiting = []
        for entry in sorted(entries, key=_is_table):
            if entry.role == "caption":
                waiting += (
                    self._settle_table(entry)
                    if _is_table(entry) and not self._is_sidecar(entry)
                    else self._settle_caption(entry)
                )
        for role, concept in dict.fromkeys((each.role, each.concept) for each in entries if each.role != "caption"):
            group = [entry for entry in entries if (entry.role, entry.concept) == (role, concept)]
            waiting += self._settle_partners(group, role, concept)
        return tuple(waiting)

    def _say(self, entry: WaitingFile, fate: FileFate, detail: str) -> None:
        if entry.id in self._fresh or fate is not FileFate.WAITING:
            self._report.say(entry.file.name, fate, detail)

    def _owners(self, entry: WaitingFile, name: str) -> list[DatasetItem]:
        """Find the items that a name may mean. Those of the file's own concept come first."""
        found = [self._items[each] for each in dict.fromkeys(self._index.peek(name, f"/{posixpath.basename(name)}"))]
        if entry.id not in self._fresh:
            found = [item for item in found if item.id in self._added]
        return [item for item in found if item.concept == entry.concept] or found

    def _give(self, entry: WaitingFile, item: DatasetItem, start: str, caption: str) -> None:
        caption = self._redactor.caption(caption)
        old = item.window_captions.get(start, "") if start else item.caption
        came_with_picture = short_stem(item.name) in entry.came_with
        has_no_say = entry.id not in self._fresh or came_with_picture or (item.id, start) in self._captioned
        if old not in ("", caption) and has_no_say:
            self._say(entry, FileFate.LEFT_OUT, f"{item.name} keeps its caption. To replace it, add this file alone")
            return
        self._captioned.add((item.id, start))
        if start:
            self._items[item.id] = item.changed(window_captions=item.window_captions | {start: caption})
        else:
            self._items[item.id] = item.changed(caption=caption)
        if old not in ("", caption):
            self._say(entry, FileFate.REPLACED, f"the caption of {item.name} was: {old}")
        else:
            self._say(entry, FileFate.CAPTION_TAKEN, f"it has the caption of {item.name}")

    def _is_sidecar(self, entry: WaitingFile) -> bool:
        """Return whether a file is one picture's own JSON file, with a caption in it."""
        if entry.file.suffix != ".json" or not self._owners(entry, stem_of(entry.file.name)):
            return False
        try:
            return bool(read_sidecar(decode_text(self._files.path_of(entry.file).read_bytes())[0]))
        except ValueError:
            return False

    def _settle_caption(self, entry: WaitingFile) -> list[WaitingFile]:
        name = entry.file.name
        listing = Listing(captions={name: str(self._files.path_of(entry.file))})
        stem = name[:-8] if name.lower().endswith(".txt.txt") else stem_of(name)
        try:
            caption = CaptionReader(listing, (name[len(stem) :],), self._limits).of(stem)
        except ValueError as problem:
            self._say(entry, FileFate.LEFT_OUT, f"its picture {problem}")
            return []
        video, start = window_of(stem)
        owners = self._owners(entry, stem)
        if owners:
            start = ""
        owners = owners or self._owners(entry, video)
        if not caption:
            self._say(entry, FileFate.LEFT_OUT, "the file is empty")
        elif len(owners) > 1:
            self._say(entry, FileFate.LEFT_OUT, _ambiguous(owners))
        elif owners:
            self._give(entry, owners[0], start, caption)
        else:
            self._say(entry, FileFate.WAITING, _NO_PICTURE)
            return [entry]
        return []

    def _settle_table(self, entry: WaitingFile) -> list[WaitingFile]:
        if entry.id not in self._fresh and not self._added:
            return [entry]
        name = entry.file.name
        by_name = collections.defaultdict(list)
        for item in self._items.values():
            by_name[item.name].append(item)
        listing = Listing(media=dict.fromkeys(by_name, ""), tables={name: str(self._files.path_of(entry.file))})
        reader = CaptionReader(listing, CAPTION_SUFFIXES, self._limits)
        done = {*entry.came_with, *entry.used_for}
        used = set(done)
        try:
            rows = {picture: reader.of(picture) for picture in by_name}
            windows = {row: window_of(stem_of(row)) for row in sorted(reader.missing_files)}
            rows |= {row: reader.of(row) for row, (_, start) in windows.items() if start}
        except ValueError as problem:
            self._say(entry, FileFate.LEFT_OUT, f"a picture in it {problem}")
            return []
        if name in listing.bad:
            self._say(entry, FileFate.LEFT_OUT, f"the file {listing.bad[name]}")
            return []
        for picture, caption in rows.items():
            if not caption or short_stem(picture) in done:
                continue
            video, start = windows.get(picture, (picture, ""))
            owners = self._owners(entry, video)
            used.add(short_stem(picture))
            if len(owners) > 1:
                self._say(entry, FileFate.LEFT_OUT, f"for its row {picture}, {_ambiguous(owners)}")
            elif owners:
                self._give(entry, owners[0], start, caption)

        missing = sorted(row for row in reader.missing_files if not row.endswith(NO_FILE_NAME))
        unread = dict(reader.orphans()).get(name)
        if missing:
            self._say(entry, FileFate.WAITING, f"no single picture matches these rows yet: {name_some(missing)}")
        elif unread:
            self._say(entry, FileFate.WAITING, unread)
        elif not used:
            self._say(entry, FileFate.LEFT_OUT, "there are no captions in it")
        return [entry.changed(used_for=tuple(sorted(used)))] if missing or unread else []

    def _settle_partners(self, entries: list[WaitingFile], role: Role, concept: str) -> list[WaitingFile]:
        by_name = {entry.file.name: entry for entry in entries}
        items = [item for item in self._items.values() if item.concept == concept]
        lacking = [item for item in items if not (item.mask if role == "mask" else item.controls)]
        claims = _claims(list(by_name), lacking, role)
        unclaimed = [name for name in by_name if name not in claims and by_name[name].id in self._fresh]
        claims |= _claims(unclaimed, items, role)
        names_by_item = collections.defaultdict(list)
        for name, owners in sorted(claims.items()):
            for owner in owners:
                names_by_item[owner.id].append(name)

        waiting = []
        for name, entry in by_name.items():
            owners = claims.get(name, [])
            present = (file for item in owners for file in (item.mask, *item.controls) if file)
            if any(file.digest == entry.file.digest for file in present):
                self._say(entry, FileFate.ALREADY_THERE, "")
                continue
            names = names_by_item[owners[0].id] if owners else []
            obstacle = _obstacle(owners, names, role)
            if obstacle:
                self._say(entry, FileFate.WAITING, obstacle)
                waiting.append(entry)
                continue
            (item,) = owners
            partners = tuple(by_name[each].file for each in names)
            self._items[item.id] = item.changed(mask=entry.file) if role == "mask" else item.changed(controls=partners)
            fate = FileFate.REPLACED if role == "mask" and item.mask else FileFate.PAIRED
            self._say(entry, fate, f"it belongs to {item.name}")
        return waiting


def _claims(names: list[str], items: list[DatasetItem], role: Role) -> dict[str, list[DatasetItem]]:
    """Return the items that each of these 'before' images or masks may belong to."""
    partners = Partners(names, [item.name for item in items])
    matches = {item.id: partners.of(item.name) for item in items}
    unmatched = {item.id: posixpath.basename(item.name) for item in items if not matches[item.id]}
    matches |= loose_matches(unmatched, partners.orphans, numbered=role == "before")
    claims = collections.defaultdict(list)
    for item in items:
        for name in matches[item.id]:
            claims[name].append(item)
    return dict(claims)


def _obstacle(owners: list[DatasetItem], names: list[str], role: Role) -> str:
    """Say why a file cannot be given to a picture. `names` are all the files that match the first of its owners."""
    if not owners:
        return _NO_PICTURE
    if len(owners) > 1:
        return _ambiguous(owners)
    places = {(control_folder_in(name), short_stem(name)) for name in names}
    if len(names) > (1 if role == "mask" else len(places)):
        return f"{name_some(names)} all match {owners[0].name}. Keep one"
    if role == "before" and owners[0].controls:
        return f"{owners[0].name} has another 'before' image, so this one waits for a new picture of that name"
    return ""


def _ambiguous(owners: list[DatasetItem]) -> str:
    names = name_some([item.name for item in owners])
    return f"several pictures match: {names}. Add it again together with its own picture"


def _keys_of(name: str) -> list[str]:
    base = posixpath.basename(name)
    return [name, stem_of(name), f"/{base}", f"/{stem_of(base)}"]


def _is_table(entry: WaitingFile) -> bool:
    return entry.file.suffix in TABLE_SUFFIXES
