"""From folders to checked datasets, with everything that is wrong in one message."""

import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from lorapod.config.schema import DatasetConfig, ProcessConfig
from lorapod.core.advice import Advice, param_name
from lorapod.core.allowed_paths import OUTSIDE_ALLOWED_ROOTS, is_allowed
from lorapod.core.errors import JobError, join_problems
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings, absolute_path
from lorapod.core.threads import THREADS, prefetched
from lorapod.core.urls import is_link
from lorapod.data import dataset_warnings
from lorapod.data.bad_files import BadFilesError, as_entries, bad_file_sentences, reasons_of
from lorapod.data.caption_files import CaptionReader, caption_suffixes
from lorapod.data.decode import BadFile, Candidate, DecodedItem, SkippedFile, decode_item
from lorapod.data.holdout import with_holdout
from lorapod.data.images import is_picture
from lorapod.data.items import ScannedDataset
from lorapod.data.listing import Listing, list_folder
from lorapod.data.pairs import Partners, control_folder_in, is_half_of_pairs, pair_folders
from lorapod.data.walk import plain_name
from lorapod.models import Model

_MOST_EXAMPLES = 10_000_000  # shuffling them takes about 1 GB
_MOST_PROBLEMS = 40
_PartnerKind = Literal["control image", "mask"]  # as messages call it


@dataclass(frozen=True)
class _PartnerFolder:
    """A folder of controls or of masks."""

    kind: _PartnerKind
    root: Path
    paths: Mapping[str, str]  # by relative name
    partners: Partners


def scan_datasets(
    settings: Settings,
    model: Model,
    process: ProcessConfig,
    abandoned: threading.Event | None = None,
    unfetched: Mapping[str, str] | None = None,
    redactor: Redactor | None = None,
) -> list[ScannedDataset]:
    """Decode and check every file. Once `abandoned` is set, it ends early with a result that must not be used.

    `unfetched` has the sources that could not be brought here, and why, for the message that names all else.
    `redactor` masks the secrets in captions. By default it knows those of the environment.
    """
    abandoned = abandoned or threading.Event()
    redactor = redactor or Redactor()
    datasets = []
    problems = []
    bad_files = []
    for dataset in process.datasets:
        try:
            datasets.append(_Scan(settings, model, dataset, abandoned, unfetched or {}, redactor).run())
        except JobError as error:
            problems.append(str(error))
            if isinstance(error, BadFilesError):
                bad_files += error.files
                datasets += error.datasets
    if bad_files:
        raise BadFilesError(" ".join(problems), bad_files, datasets)
    if problems:
        raise JobError("dataset", " ".join(problems))
    _check_epoch_length(datasets)
    if process.validation and not abandoned.is_set():
        return with_holdout(datasets, process.validation)
    return datasets


def _check_epoch_length(datasets: list[ScannedDataset]) -> None:
    """Raise if the repeats, which multiply, make an epoch too long for the trainer to shuffle in memory."""
    examples = 0
    for dataset in datasets:
        options = dataset.settings
        copies = options.num_repeats * len(options.resolution) * (1 + options.flip_x) * (1 + options.flip_y)
        examples += copies * sum(item.repeats for item in dataset.items)
    if examples > _MOST_EXAMPLES:
        raise JobError(
            "dataset",
            f"With its repeats, resolutions and flips, an epoch has {examples:,} examples, over the limit of "
            f"{_MOST_EXAMPLES:,}. Lower num_repeats, or the numbers that the folders' names start with. Only steps "
            "sets how long a job trains.",
        )


class _Scan:
    """The scan of one dataset. It collects all problems, so that the user hears of them at once."""

    def __init__(
        self,
        settings: Settings,
        model: Model,
        dataset: DatasetConfig,
        abandoned: threading.Event,
        unfetched: Mapping[str, str],
        redactor: Redactor,
    ) -> None:
        self._redactor = redactor
        self._unfetched = unfetched
        self._settings = settings
        self._model = model
        self._dataset = dataset
        self._abandoned = abandoned
        self._fatal: list[str] = []  # problems that skipping a file cannot fix
        self._bad: dict[str, str] = {}  # file -> what finishes the sentence "<file> ..."
        self._skipped: dict[str, str] = {}  # file -> why it is left out
        self._unmasked_captions: dict[tuple[str, str], str] = {}

    def run(self) -> ScannedDataset:
        dataset = self._dataset
        root, control_roots, mask_root = self._roots()
        target_prefix = ""
        if not dataset.control_folders:
            target_prefix, control_roots = self._pairs_in(root)
        partner_roots = [*control_roots, mask_root] if mask_root else control_roots
        suffixes = caption_suffixes(dataset)
        listing = list_folder(self._settings, root, suffixes, leave_out=partner_roots)
        self._drop_non_targets(listing, target_prefix)
        if not control_roots and "edit" in self._model.kinds and not self._fatal:
            self._check_for_forgotten_pairs(root, listing)

        captions = CaptionReader(listing, suffixes, self._settings.limits)
        candidates = self._candidates(listing, target_prefix, control_roots, mask_root)
        checked = self._decode_all(candidates, captions, needs_controls=bool(control_roots))
        self._skipped |= listing.skipped | dict(captions.orphans())
        self._bad |= listing.bad
        scanned = [self._scanned(checked, captions)] if checked and not self._fatal else []
        self._raise_problems(scanned, has_items=bool(checked))
        if not checked:
            raise self._nothing_to_train(root, listing)
        return scanned[0]

    def _scanned(self, checked: list[DecodedItem], captions: CaptionReader) -> ScannedDataset:
        dataset = self._dataset
        skipped = self._skipped | reasons_of(self._bad)
        masked = [name for name, _ in self._unmasked_captions]
        warnings, notes = dataset_warnings.warnings_for(
            self._model, dataset, checked, skipped, captions.guessed, masked
        )
        return ScannedDataset(
            settings=dataset,
            items=[entry.item for entry in checked],
            skipped=as_entries(skipped),
            warnings=warnings,
            missing_files=captions.missing_files,
            notes=notes,
            unmasked_captions=self._unmasked_captions,
            thumbnail_hashes={entry.item.name: entry.thumbnail_hashes for entry in checked},
        )

    def _roots(self) -> tuple[Path, list[Path], Path | None]:
        """Return the folders of the dataset, of its controls and of its masks."""
        dataset = self._dataset
        root = self._folder("dataset_path", dataset.folder_path)
        control_roots = [self._folder("control_path", text) for text in dataset.control_folders]
        mask_root = self._folder("mask_path", dataset.mask_path) if dataset.mask_path else None
        if root is None:
            raise JobError("dataset", join_problems(self._fatal))
        if dataset.folder_path == dataset.mask_path:
            self._fatal.append(
                f"{param_name('mask_path')} is the dataset itself. Give a separate folder of masks, or set alpha_mask."
            )
            mask_root = None
        return root, [path for path in control_roots if path], mask_root

    def _folder(self, param: str, text: str) -> Path | None:
        """Return the folder that a setting names, or record why there is none."""
        field = param_name(param)
        folder = absolute_path(text)
        if text in self._unfetched:
            self._fatal.append(self._unfetched[text])
        elif is_link(text):
            self._fatal.append(f"{field} is a link, but run.py cannot download links. Give a folder instead.")
        elif not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            state = "is not a folder" if os.path.lexists(folder) else "does not exist"
            self._fatal.append(f"{field} {folder} {state}. Give a folder or archive where the job runs, or a link.")
        else:
            return folder
        return None

    def _pairs_in(self, root: Path) -> tuple[str, list[Path]]:
        """Look for target and control folders inside the dataset.

        Returns the prefix of the targets' names, and the control folders.
        """
        key = self._model.key
        max_controls = self._model.max_controls
        layout = pair_folders(root)
        if layout is None:
            if self._model.needs_controls:
                controls_name = param_name("control_path")
                self._fatal.append(
                    f"{controls_name} is missing. {key} needs a 'before' image with the same name as each image, "
                    f"either in {controls_name} or in a before/ folder beside after/ (or control/ beside target/)."
                )
            return "", []
        target, controls = layout
        if not max_controls:
            self._fatal.append(
                f"The dataset has {target.name}/ and {controls[0].name}/, but {key} takes no control images. "
                "Choose an edit model, or rename the folders."
            )
        elif len(controls) > max_controls:
            self._fatal.append(
                f"The dataset has {len(controls)} control folders, but {key} takes at most {max_controls}."
            )
        for path in controls:
            if path.is_symlink() and not is_allowed(path, self._settings.allowed_roots):
                raise JobError("dataset", f"{path.name} {OUTSIDE_ALLOWED_ROOTS}. Replace the link with a copy.")
        return f"{plain_name(target.relative_to(root).as_posix())}/", controls

    def _check_for_forgotten_pairs(self, root: Path, listing: Listing) -> None:
        """Refuse a dataset that seems meant as pairs, for a model that would also train on it as plain images."""
        controls_name = param_name("control_path")
        pictures = (name for name in listing.media if name not in listing.unknown)
        folder = next(filter(None, map(control_folder_in, pictures)), None)
        if folder:
            self._fatal.append(
                f"The dataset has {folder}/, but no after/ or target/ beside it. To learn an edit, move the results "
                f"there, or give the folder as {controls_name}. To train on its images too, rename the folder."
            )
        elif is_allowed(root.parent, self._settings.allowed_roots) and is_half_of_pairs(root):
            self._fatal.append(
                f"{controls_name} is missing, but the dataset is {root.name}/, with control images beside it. To learn "
                f"an edit, give their folder as {controls_name}. To train on {root.name}/ alone, rename it."
            )

    def _drop_non_targets(self, listing: Listing, target_prefix: str) -> None:
        for name in list(listing.media):
            if not name.startswith(target_prefix):
                del listing.media[name]
                if name not in listing.unknown:
                    self._skipped[name] = f"only the images in {target_prefix} are trained"

    def _candidates(
        self, listing: Listing, target_prefix: str, control_roots: list[Path], mask_root: Path | None
    ) -> Iterator[Candidate]:
        """Yield each media file with its controls and its mask. At the end, record those that matched no file."""
        targets = [name.removeprefix(target_prefix) for name in listing.media]
        folders = [self._partner_folder("control image", root, targets) for root in control_roots]
        if mask_root:
            folders.append(self._partner_folder("mask", mask_root, targets))
        for name, path in listing.media.items():
            controls = []
            mask = None
            for folder in folders:
                matches = folder.partners.of(name.removeprefix(target_prefix))
                if len(matches) > 1:
                    self._bad[name] = f"has two {folder.kind}s, {matches[0]} and {matches[1]}: keep one"
                if matches and folder.kind == "mask":
                    mask = Path(folder.paths[matches[0]])
                elif matches:
                    controls.append(Path(folder.paths[matches[0]]))
            yield Candidate(
                name=name, path=Path(path), has_media_suffix=name not in listing.unknown, controls=controls, mask=mask
            )
        for folder in folders:
            reason = f"this {folder.kind} matches no image: give it the same name as its image"
            self._skipped |= {f"{folder.root.name}/{name}": reason for name in folder.partners.orphans}

    def _partner_folder(self, kind: _PartnerKind, root: Path, targets: list[str]) -> _PartnerFolder:
        listing = list_folder(self._settings, root, (".txt", ".caption"))
        self._bad |= {f"{root.name}/{name}": problem for name, problem in listing.bad.items()}
        misplaced = f"captions beside a {kind} are not read: put them beside the images to train on"
        unread = dict.fromkeys(listing.captions | listing.tables, misplaced) | listing.skipped
        self._skipped |= {f"{root.name}/{name}": reason for name, reason in unread.items()}
        pictures = [name for name, path in listing.media.items() if name not in listing.unknown or is_picture(path)]
        return _PartnerFolder(kind, root, listing.media, Partners(pictures, targets))

    def _decode_all(
        self, candidates: Iterator[Candidate], captions: CaptionReader, *, needs_controls: bool
    ) -> list[DecodedItem]:
        """Return the items that can be trained, with their captions, and record the problems of the others.

        In a dataset of pairs every item `needs_controls`. Without one, its instruction would be learned as a
        description of its image.
        """

        def decode(candidate: Candidate) -> tuple[str, DecodedItem | BadFile | SkippedFile | None]:
            return candidate.name, decode_item(candidate, self._model, self._dataset, self._settings.limits.pixels)

        checked = []
        for name, outcome in prefetched(decode, candidates, ahead=4 * THREADS, threads=THREADS):
            if self._abandoned.is_set():
                break
            if outcome is None:
                continue
            try:
                caption = captions.of(name)  # also of a file that is left out, whose caption is then no orphan
            except ValueError as problem:
                if isinstance(outcome, DecodedItem):
                    outcome = BadFile(str(problem))
            if isinstance(outcome, SkippedFile):
                self._skipped[name] = outcome.reason
            elif isinstance(outcome, BadFile):
                self._bad[name] = outcome.problem
            elif needs_controls and not outcome.item.controls and not self._fatal:
                self._bad[name] = f"has no {Advice.CONTROL_PICTURE}: add one with the same file name"
            elif name not in self._bad:
                item = replace(outcome.item, caption=self._masked(name, caption), caption_file=captions.used.get(name))
                checked.append(replace(outcome, item=item))
        return checked

    def _masked(self, name: str, caption: str) -> str:
        """Mask a caption's secrets here, where it enters, so that they are never uploaded, trained on or stored."""
        masked = self._redactor.caption(caption)
        if masked != caption:
            self._unmasked_captions[name, masked] = caption
        return masked

    def _raise_problems(self, scanned: list[ScannedDataset], *, has_items: bool) -> None:
        """Raise for fatal problems, and for bad files unless they may be skipped and some good ones are left."""
        may_skip = self._dataset.skip_bad_files
        problems = []
        if self._bad and has_items and not may_skip:
            problems.append(f"{len(self._bad)} file(s) cannot be trained. Fix them, or {Advice.SKIP_BAD_FILES}.")
        problems += self._fatal
        if self._bad and not (may_skip and has_items):
            problems += bad_file_sentences(self._bad)
            raise BadFilesError(join_problems(problems, _MOST_PROBLEMS), as_entries(reasons_of(self._bad)), scanned)
        if problems:
            raise JobError("dataset", join_problems(problems, _MOST_PROBLEMS))

    def _nothing_to_train(self, root: Path, listing: Listing) -> JobError:
        texts = {*listing.captions, *listing.tables, *listing.unknown}
        fix = next((reason for name, reason in self._skipped.items() if name not in texts), None)
        is_fetched = root.is_relative_to(self._settings.state_dir)
        where = "The dataset" if is_fetched else f"{param_name('dataset_path')} {root}"
        return JobError("dataset", f"{where} has nothing to train on: {fix or 'add images to it'}.")
