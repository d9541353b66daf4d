"""Copies of the dataset for jobs, which later edits leave alone. The same content always gives the same folder."""

import collections
import itertools
import json
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorapod.console.dataset.file_store import DatasetFiles
from lorapod.console.dataset.record import DatasetConcept, DatasetFile, DatasetItem, DatasetRecord
from lorapod.core.file_names import path_below
from lorapod.core.files import atomic_write, retry_while_in_use
from lorapod.core.redact import map_leaves
from lorapod.data import origin, pack_note
from lorapod.data.origin import SubsetOrigin
from lorapod.data.walk import folded, stem_of
from lorapod.run_state.fingerprint import digest

_UNUSED_SECONDS = 15 * 60  # time for a job that is being started to get its record
_USED_MARK = ".used"  # in a snapshot that a job has had
_CONCEPT_NAMES = ".concepts.json"  # in a snapshot, because a request has no place for them
_MAX_STEM_BYTES = 200  # This leaves room for the suffixes in a file's name.


@dataclass
class SnapshotPlan:
    """A snapshot's files and datasets, with paths that are relative to its folder."""

    files: dict[str, DatasetFile | bytes] = field(default_factory=dict)
    entries: list[dict[str, Any]] = field(default_factory=list)  # as in the `datasets` param
    item_ids: list[dict[str, str]] = field(default_factory=list)  # for each entry, by the names that a job sees
    concept_names: dict[str, str] = field(default_factory=dict)  # by the path of each entry


def plan_snapshot(record: DatasetRecord, *, with_controls: bool) -> SnapshotPlan:
    """Lay out one dataset for each concept, and for each layout among its items."""
    plan = SnapshotPlan()
    for concept in record.concepts:
        groups = collections.defaultdict(list)
        for item in record.items:
            if item.concept == concept.id and not item.file.problem:
                groups[item.layout.model_dump_json()].append(item if with_controls else item.changed(controls=()))
        for items in groups.values():
            _add_dataset(plan, concept, items, items[0].layout)
    if not plan.entries:
        _add_dataset(plan, record.concepts[0], [], SubsetOrigin())
    return plan


def _add_dataset(plan: SnapshotPlan, concept: DatasetConcept, items: list[DatasetItem], layout: SubsetOrigin) -> None:
    ending = f"-{len(plan.entries) + 1}" if plan.entries else ""
    pictures = f"pictures{ending}"
    masks = f"masks{ending}"
    entry: dict[str, Any] = {"path": pictures}
    if layout != SubsetOrigin():
        plan.files[f"{pictures}/{origin.PACKED_NAME}"] = origin.ORIGINS.dump_json([layout])
        masks = f"{pictures}/0/mask_path"
        pictures = f"{pictures}/0/folder_path"
    else:
        plan.files[f"{pictures}/{pack_note.NAME}"] = pack_note.dump_note({})  # The layout has been read already.
        if any(item.mask for item in items):
            entry["mask_path"] = masks
    most_controls = max((len(item.controls) for item in items), default=0)
    controls = [f"before{ending}" + (f".{number + 1}" if number else "") for number in range(most_controls)]
    if controls:
        entry["control_path"] = controls

    names = {}
    for item, stem in zip(items, _distinct_stems(items), strict=True):
        name = stem + item.file.suffix
        names[name] = item.id
        plan.files[f"{pictures}/{name}"] = item.file
        for start, caption in ({"": item.caption} | item.window_captions).items():
            if caption:
                plan.files[f"{pictures}/{stem}{start}.txt"] = caption.encode()
        for folder, file in [*zip(controls, item.controls, strict=False), (masks, item.mask)]:
            if file:
                plan.files[f"{folder}/{stem}{file.suffix}"] = file
    options = concept.model_dump(exclude={"id", "name"})
    plan.entries.append(entry | {key: value for key, value in options.items() if value})
    plan.item_ids.append(names)
    plan.concept_names[entry["path"]] = concept.name


def _distinct_stems(items: list[DatasetItem]) -> Iterator[str]:
    """Yield stems under which no item can get another's caption, 'before' image or mask."""
    taken: set[str] = set()
    for item in items:
        folder, slash, name = stem_of(item.name).rpartition("/")
        plain = folder + slash + name.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        for stem in itertools.chain([plain], (f"{plain} ({number})" for number in itertools.count(2))):
            keys = {folded(stem), folded(stem + item.file.suffix)}
            if not keys & taken:
                taken |= keys
                yield stem
                break


def concept_name(dataset_folder: Path) -> str | None:
    """Return the name that the user gave to a snapshot's dataset, or None for any other folder."""
    try:
        return json.loads((dataset_folder.parent / _CONCEPT_NAMES).read_bytes()).get(dataset_folder.name)
    except (OSError, ValueError):
        return None


class DatasetSnapshots:
    def __init__(self, folder: Path, files: DatasetFiles) -> None:
        self._folder = folder
        self._files = files
        self._lock = threading.Lock()

    def params_for(self, plan: SnapshotPlan) -> dict[str, Any]:
        """Make the snapshot if it does not exist, and return the params that point a request at it."""
        contents = [(name, file.hex() if isinstance(file, bytes) else file.key) for name, file in plan.files.items()]
        root = self._folder / digest(sorted(contents))[:16]
        with self._lock:
            if not root.exists():
                self._write(plan, root)
            atomic_write(root / _CONCEPT_NAMES, json.dumps(plan.concept_names).encode())
            (root / _USED_MARK).unlink(missing_ok=True)
            os.utime(root)
        entries = [_with_full_paths(entry, root) for entry in plan.entries]
        first = entries[0]
        if len(entries) > 1 or first.keys() - {"path", "control_path", "mask_path"}:
            return {"datasets": entries}
        return {"dataset_path": first.pop("path")} | first

    def remove_unused(self, params_of_jobs: Iterable[Mapping[str, Any]]) -> None:
        """Remove the snapshots whose jobs are gone, and those that no job took up in time."""
        leaves: list[Any] = []
        for params in params_of_jobs:
            map_leaves(dict(params), leaves.append)
        paths = (Path(leaf) for leaf in leaves if isinstance(leaf, str))
        in_use = {part for path in paths for part in path.parts}  # by name, since a folder may have several paths
        with self._lock:
            for root in self._folder.glob("*/"):
                if root.name in in_use:
                    (root / _USED_MARK).touch()
                elif (root / _USED_MARK).exists() or time.time() - root.stat().st_mtime > _UNUSED_SECONDS:
                    doomed = root.rename(self._folder / f".{uuid.uuid4().hex}")  # Half a snapshot must not be found.
                    shutil.rmtree(doomed, ignore_errors=True)

    def _write(self, plan: SnapshotPlan, root: Path) -> None:
        partial = self._folder / f".{uuid.uuid4().hex}"
        for name, file in plan.files.items():
            path = path_below(partial, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(file, bytes):
                path.write_bytes(file)
                continue
            try:
                path.hardlink_to(self._files.path_of(file))
            except OSError:  # not every file system has hard links
                shutil.copyfile(self._files.path_of(file), path)
        retry_while_in_use(lambda: partial.rename(root))


def _with_full_paths(entry: dict[str, Any], root: Path) -> dict[str, Any]:
    entry = entry | {key: str(root / entry[key]) for key in ("path", "mask_path") if key in entry}
    controls = [str(root / folder) for folder in entry.get("control_path", ())]
    if controls:
        entry["control_path"] = controls if len(controls) > 1 else controls[0]
    return entry
