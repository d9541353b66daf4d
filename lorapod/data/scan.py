"""From folders to checked datasets, with everything that is wrong in one message."""

import collections
import functools
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from lorapod.config.schema import DatasetConfig, ProcessConfig
from lorapod.core.advice import Advice
from lorapod.core.allowed_paths import OUTSIDE, is_allowed
from lorapod.core.errors import JobError, listed
from lorapod.core.settings import Settings, absolute
from lorapod.core.threads import THREADS, prefetched
from lorapod.core.urls import is_link
from lorapod.data import dataset_warnings
from lorapod.data.caption_files import CaptionReader, caption_suffixes
from lorapod.data.decode import BadFile, Candidate, DecodedItem, SkippedFile, check
from lorapod.data.holdout import with_holdout
from lorapod.data.images import is_picture
from lorapod.data.items import ScannedDataset
from lorapod.data.listing import Listing, list_folder
from lorapod.data.pairs import Partners, pair_folders
from lorapod.data.walk import composed
from lorapod.models import Model

_MOST_PROBLEMS = 40


def scan_datasets(
    settings: Settings,
    model: Model,
    process: ProcessConfig,
    abandoned: threading.Event | None = None,
    unfetched: Mapping[str, str] | None = None,
) -> list[ScannedDataset]:
    """Decodes every file. Once `abandoned` is set, it ends early with a result that must not be used.

    `unfetched` has the sources that could not be brought here, and why, for the message that names all else.
    """
    datasets, problems, abandoned = [], [], abandoned or threading.Event()
    for dataset in process.datasets:
        try:
            datasets.append(_Scan(settings, model, dataset, abandoned, unfetched or {}).run())
        except JobError as error:
            problems.append(str(error))
    if problems:
        raise JobError("dataset", " ".join(problems))
    return with_holdout(datasets, process.validation) if process.validation and not abandoned.is_set() else datasets


class _Scan:
    def __init__(
        self,
        settings: Settings,
        model: Model,
        dataset: DatasetConfig,
        abandoned: threading.Event,
        unfetched: Mapping[str, str],
    ) -> None:
        self._unfetched = unfetched
        self._settings, self._model, self._dataset, self._abandoned = settings, model, dataset, abandoned
        self._fatal: list[str] = []  # problems that skipping a file cannot mend
        self._bad: dict[str, str] = {}
        self._skipped: dict[str, str] = {}

    def run(self) -> ScannedDataset:
        dataset, suffixes = self._dataset, caption_suffixes(self._dataset)
        root = self._folder("dataset_path", dataset.folder_path)
        control_roots = [path for text in dataset.control_folders if (path := self._folder("control_path", text))]
        mask_root = self._folder("mask_path", dataset.mask_path) if dataset.mask_path else None
        if root is None:
            raise JobError("dataset", listed(self._fatal))
        if dataset.folder_path == dataset.mask_path:
            self._fatal.append("mask_path is the dataset itself: give the masks alone, or set alpha_mask.")
            mask_root = None
        targets = ""
        if not dataset.control_folders:
            targets, control_roots = self._pairs_in(root)
        listing = list_folder(self._settings, root, suffixes, [*control_roots, *filter(None, [mask_root])])
        for name in [name for name in listing.media if not name.startswith(targets)]:
            if listing.media.pop(name) and name not in listing.unknown:
                self._skipped[name] = f"it is outside {targets}"
        captions = CaptionReader(listing, suffixes, self._settings.limits)
        checked = self._check(listing, self._candidates(listing, targets, control_roots, mask_root), captions)
        self._skipped |= listing.skipped | dict(captions.orphans())
        self._bad |= listing.bad

        problems = self._fatal + ([] if dataset.skip_bad_files and checked else _sentences(self._bad))
        if self._bad and checked and not dataset.skip_bad_files:
            problems.insert(0, f"{len(self._bad)} file(s) cannot be trained: fix them, or {Advice.SKIP_BAD_FILES}.")
        if problems:
            raise JobError("dataset", listed(problems, _MOST_PROBLEMS))
        if not checked:
            fix = next((why for name, why in self._skipped.items() if name not in listing.captions), None)
            where = "The dataset" if root.is_relative_to(self._settings.state) else f"dataset_path {root}"
            raise JobError("dataset", f"{where} has nothing to train on: {fix or 'put pictures in it'}.")
        skipped = self._skipped | {name: f"it {problem}" for name, problem in self._bad.items()}
        warnings, notes = dataset_warnings.advise(self._model, dataset, checked, skipped, captions.guessed)
        return ScannedDataset(
            settings=dataset,
            items=[entry.item for entry in checked],
            skipped=[{"file": name, "reason": reason} for name, reason in sorted(skipped.items())],
            warnings=warnings,
            missing_files=captions.missing_files,
            notes=notes,
            likenesses={entry.item.name: entry.likenesses for entry in checked},
        )

    def _folder(self, field: str, text: str) -> Path | None:
        folder = absolute(text)
        if text in self._unfetched:
            self._fatal.append(self._unfetched[text])
        elif is_link(text):
            self._fatal.append(f"{field} is a link, which only the worker fetches: give run.py a folder.")
        elif not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            state = "is not a folder" if os.path.lexists(folder) else "does not exist"
            self._fatal.append(f"{field} {folder} {state}: give a folder or archive on the worker, or a link.")
        else:
            return folder
        return None

    def _pairs_in(self, root: Path) -> tuple[str, list[Path]]:
        """With no control_path: the prefix of the targets' names, and the control folders beside them."""
        key, most, layout = self._model.key, self._model.max_controls, pair_folders(root)
        if layout is None:
            if most:
                self._fatal.append(
                    f"control_path is missing: {key} needs 'before' pictures with the same names, in control_path "
                    "or in a before/ folder beside after/ (or control/ beside target/)."
                )
            return "", []
        target, controls = layout
        if not most:
            self._fatal.append(
                f"The dataset has {target.name}/ and {controls[0].name}/, but {key} takes no controls: choose an edit "
                "model, or rename the folders."
            )
        elif len(controls) > most:
            self._fatal.append(f"The dataset has {len(controls)} control folders: {key} takes at most {most}.")
        links = (path for path in controls if path.is_symlink())
        if outside := [path.name for path in links if not is_allowed(path, self._settings.allowed_roots)]:
            raise JobError("dataset", f"{outside[0]} {OUTSIDE}: put a copy there instead.")
        return f"{composed(str(target.relative_to(root)))}/", controls

    def _candidates(
        self, listing: Listing, targets: str, control_roots: list[Path], mask_root: Path | None
    ) -> Iterator[Candidate]:
        names = [name.removeprefix(targets) for name in listing.media]
        folders = [("control", root) for root in control_roots] + ([("mask", mask_root)] if mask_root else [])
        partners = []
        for kind, root in folders:
            found = list_folder(self._settings, root, (".txt", ".caption"))
            self._bad |= {f"{root.name}/{name}": problem for name, problem in found.bad.items()}
            unread = dict.fromkeys(found.captions, "captions belong beside the dataset's own pictures") | found.skipped
            self._skipped |= {f"{root.name}/{name}": reason for name, reason in unread.items()}
            pictures = [name for name, path in found.media.items() if name not in found.unknown or is_picture(path)]
            partners.append((kind, root, found.media, Partners(pictures, names)))
        for name, path in listing.media.items():
            matched: dict[str, list[Path]] = {"control": [], "mask": []}
            for kind, _, paths, index in partners:
                matches = index.of(name.removeprefix(targets))
                matched[kind] += [Path(paths[match]) for match in matches[:1]]
                if matches[1:]:
                    self._bad[name] = f"has two {kind}s, {matches[0]} and {matches[1]}: keep one"
            promised, mask = name not in listing.unknown, next(iter(matched["mask"]), None)
            yield Candidate(name=name, path=Path(path), promised=promised, controls=matched["control"], mask=mask)
        for kind, root, _, index in partners:
            reason = f"this {kind} matches no picture: give it a picture's name"
            self._skipped |= {f"{root.name}/{name}": reason for name in index.orphans}

    def _check(self, listing: Listing, candidates: Iterator[Candidate], captions: CaptionReader) -> list[DecodedItem]:
        decode = functools.partial(
            check, model=self._model, dataset=self._dataset, most_pixels=self._settings.limits.pixels
        )
        checked = []
        for name, outcome in prefetched(lambda c: (c.name, decode(c)), candidates, ahead=4 * THREADS, threads=THREADS):
            if self._abandoned.is_set():
                break
            if outcome is None:
                continue
            try:
                caption = captions.of(name)  # also of a file that is left out, whose caption is then no orphan
            except ValueError as problem:
                outcome = BadFile(str(problem)) if isinstance(outcome, DecodedItem) else outcome
            if isinstance(outcome, SkippedFile):
                self._skipped[name] = outcome.reason
            elif isinstance(outcome, BadFile):
                self._bad[name] = outcome.problem
            elif self._model.needs_controls and not outcome.item.controls and not self._fatal:
                self._bad[name] = f"has no {Advice.CONTROL_PICTURE}: give it one of the same name"
            elif name not in self._bad:
                checked.append(
                    replace(outcome, item=replace(outcome.item, caption=caption, caption_file=captions.used.get(name)))
                )
        return checked


def _sentences(bad: dict[str, str]) -> list[str]:
    """Files with the same problem share a sentence, so that more of them can be named."""
    files = collections.defaultdict(list)
    for name, problem in sorted(bad.items()):
        files[problem].append(name)
    return [
        f"{'Each of ' if names[1:] else ''}{dataset_warnings.some(names, 50)} {problem}."
        for problem, names in files.items()
    ]
