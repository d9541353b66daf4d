"""From folders to checked datasets, with everything that is wrong in one message."""

import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorapod.config.schema import ProcessConfig
from lorapod.core.advice import Advice, param_name
from lorapod.core.errors import JobError, join_problems
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.core.threads import THREADS, prefetched
from lorapod.core.units import format_count
from lorapod.data import dataset_warnings
from lorapod.data.bad_files import BadFilesError, as_entries, bad_file_sentences, reasons_of
from lorapod.data.decode import BadFile, Candidate, DecodedItem, SkippedFile, decode_item
from lorapod.data.holdout import with_holdout
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.layout.layout_warnings import layout_warnings
from lorapod.data.layout.layouts import subsets_of
from lorapod.data.layout.matching import Matching
from lorapod.data.layout.subset import DatasetSource, Subset
from lorapod.data.layout.subset_captions import SubsetCaptions
from lorapod.data.walk import stem_of
from lorapod.models import Model

_MOST_EXAMPLES = 10_000_000  # shuffling them takes about 1 GB
_MOST_PROBLEMS = 40


def scan_datasets(
    settings: Settings,
    model: Model,
    process: ProcessConfig,
    abandoned: threading.Event | None = None,
    unfetched: Mapping[str, str] | None = None,
    redactor: Redactor | None = None,
    *,
    asked: Mapping[str, Any] | None = None,
    private_folders: Collection[Path] = (),
    missing: Mapping[str, Mapping[str, str]] | None = None,
) -> list[ScannedDataset]:
    """Decode and check every file. Once `abandoned` is set, it ends early with a result that must not be used.

    Each of the job's datasets gives one result for each of its subsets, such as kohya's img/ and reg/.
    `unfetched` has the sources that could not be brought here, and why, for the message that names all else.
    `redactor` masks the secrets in captions. By default it knows those of the environment.
    `asked` is the process block without a preset's values. What it sets wins over a dataset's .toml.
    No path in such a file may reach the `private_folders`.
    `missing` has the files that could not be downloaded into a folder, with their problems. They count as bad files.
    """
    abandoned = abandoned or threading.Event()
    redactor = redactor or Redactor()
    asked = asked or process.model_dump(exclude_unset=True)
    datasets = []
    errors: list[tuple[int, JobError]] = []
    skippable: set[tuple[int, str]] = set()
    for index, dataset in enumerate(process.datasets):
        source = DatasetSource(
            settings=settings,
            model=model,
            process=process,
            dataset=dataset,
            given_keys={key for key, value in asked["datasets"][index].items() if value not in ("", None)},
            gives_batch_size="batch_size" in asked.get("train", {}),
            private_folders=private_folders,
        )
        try:
            subsets = subsets_of(source, unfetched or {})
        except JobError as error:
            errors.append((index, error))
            continue
        listed: set[str] = set()
        for subset in subsets:
            subset.listing.bad.update((missing or {}).get(dataset.folder_path, {}))
            scan = _Scan(source, subset, index, abandoned, redactor)
            try:
                datasets.append(scan.run(listed))
            except JobError as error:
                errors.append((index, error))
                if isinstance(error, BadFilesError):
                    datasets += error.datasets
            skippable |= {(index, name) for name in scan.skippable}
    _raise_together(errors, datasets, len(skippable), has_several_sources=len(process.datasets) > 1)
    if all(dataset.settings.is_reg for dataset in datasets) and not all(each.is_reg for each in process.datasets):
        raise JobError(
            "dataset",
            "The dataset has only regularisation images, in reg/ or with is_reg, so there is no subject to learn. Give "
            "the folder that also holds the subject's images.",
        )
    _check_epoch_length(datasets)
    if process.validation and not abandoned.is_set():
        return with_holdout(datasets, process.validation)
    return datasets


def _raise_together(
    errors: list[tuple[int, JobError]], datasets: list[ScannedDataset], skippable: int, *, has_several_sources: bool
) -> None:
    """Raise one error for all, if there are any. Each comes with the index of its source.

    `datasets` is what could be scanned in spite of them, and `skippable` counts the files that could be left out.
    """
    sentences = []
    if skippable:
        count = format_count(skippable, "file")
        sentences.append(f"{count} cannot be trained. Fix such files, or {Advice.SKIP_BAD_FILES}.")
    for index, error in errors:
        # Two datasets may have files of the same name.
        sentences.append(f"In dataset {index + 1}: {error}" if has_several_sources and error.files else str(error))
    message = " ".join(dict.fromkeys(sentences))
    files = {(index, file["file"], file["reason"]): file for index, error in errors for file in error.files}
    if files:
        raise BadFilesError(message, list(files.values()), datasets)
    if errors:
        raise JobError("dataset", message)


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
    """The scan of one subset. It collects all problems, so that the user hears of them at once."""

    def __init__(
        self, source: DatasetSource, subset: Subset, index: int, abandoned: threading.Event, redactor: Redactor
    ) -> None:
        self.skippable: list[str] = []  # the bad files that stop the job only for want of skip_bad_files
        self._redactor = redactor
        self._settings = source.settings
        self._model = source.model
        self._match_target = source.process.model.model_kwargs.match_target_res
        self._subset = subset
        self._source_index = index
        self._dataset = subset.settings
        self._abandoned = abandoned
        self._matching = Matching(source.settings, source.model, subset)
        self._fatal = [*subset.problems, *self._matching.problems]  # problems that skipping a file cannot fix
        self._bad = subset.listing.bad  # file -> what finishes the sentence "<file> ..."
        self._skipped = subset.listing.skipped  # file -> why it is left out
        self._unmasked_captions: dict[tuple[str, str], str] = {}
        self._origin = subset.origin
        if self._matching.is_one_pair_a_folder:
            self._origin = subset.origin.model_copy(update={"reads_folder_names": False})
        if redactor.contains_secret(self._origin.model_dump_json()):
            self._fatal.append("A caption in the dataset's .toml or folder name holds a token or key. Remove it.")

    def run(self, listed: set[str]) -> ScannedDataset:
        """Scan the files. `listed` collects the skipped ones of a source's subsets, so that each is named once."""
        matching = self._matching
        captions = SubsetCaptions(self._subset, matching, self._settings.limits)
        checked = self._decode_all(matching.candidates(), captions, needs_controls=matching.has_pairs)
        checked = self._with_windows(checked, captions)
        checked = [replace(entry, item=self._as_laid_out(entry.item)) for entry in checked]
        skipped = self._skipped | dict(captions.orphans())
        self._skipped = {name: reason for name, reason in skipped.items() if name not in listed or not checked}
        listed.update(skipped)
        scanned = [self._scanned(checked, captions)] if checked and not self._fatal else []
        self._raise_problems(scanned, has_items=bool(checked))
        if not checked:
            raise self._nothing_to_train()
        return scanned[0]

    def _scanned(self, checked: list[DecodedItem], captions: SubsetCaptions) -> ScannedDataset:
        dataset = self._dataset
        items = [entry.item for entry in checked]
        skipped = self._skipped | reasons_of(self._bad)
        masked = [name for name, _ in self._unmasked_captions]
        warnings, notes = dataset_warnings.warnings_for(
            self._model, dataset, checked, skipped, captions.files.guessed, masked
        )
        warnings = [*self._subset.warnings, *self._matching.warnings, *warnings]
        warnings += layout_warnings(self._model, items, match_target=self._match_target)
        return ScannedDataset(
            settings=dataset,
            source=self._source_index,
            origin=self._origin,
            items=items,
            skipped=as_entries(skipped),
            warnings=warnings,
            missing_files=captions.files.missing_files,
            notes=notes,
            unmasked_captions=self._unmasked_captions,
            thumbnail_hashes={entry.item.name: entry.thumbnail_hashes for entry in checked},
        )

    def _as_laid_out(self, item: Item) -> Item:
        """Name an item's controls, and give it what the names of its folders say."""
        if item.controls:
            names = {control.path: control.name for control in self._matching.controls[item.video or item.name]}
            item = replace(item, controls=tuple(replace(each, name=names[each.path]) for each in item.controls))
        if not self._origin.reads_folder_names:
            return replace(item, repeats=1)
        if item.caption or self._dataset.default_caption or item.controls:  # A folder's name is no instruction.
            return item
        return replace(item, folder_caption=self._redactor.caption(self._origin.subject_of(item.name)))

    def _decode_all(
        self, candidates: Iterator[Candidate], captions: SubsetCaptions, *, needs_controls: bool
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
                self._bad[name] = self._matching.without_control(name)
            elif name not in self._bad:
                item = replace(outcome.item, caption=self._masked(name, caption), caption_file=captions.used.get(name))
                checked.append(replace(outcome, item=item))
        return checked

    def _with_windows(self, checked: list[DecodedItem], captions: SubsetCaptions) -> list[DecodedItem]:
        """Replace each video that was cut by its windows. One with no caption of its own has the video's."""
        if not any(entry.windows for entry in checked):
            return checked
        entries = [entry for entry in checked if not entry.windows]
        for entry in checked:
            shared = self._unmasked_captions.pop((entry.item.name, entry.item.caption), None) if entry.windows else None
            for window in entry.windows:
                name = window.item.name
                if name in self._subset.listing.media:
                    self._bad[name] = f"has the name of a clip that is cut from {entry.item.name}: rename it"
                    continue
                try:
                    caption = self._masked(name, captions.of(name) or shared or entry.item.caption)
                except ValueError as problem:
                    self._bad[name] = str(problem)
                    continue
                item = replace(window.item, caption=caption, caption_file=captions.used.get(name))
                entries.append(replace(window, item=item))
        # A worker finds the packed windows as files, and lists them in this order.
        return sorted(entries, key=lambda entry: (stem_of(entry.item.name), entry.item.name))

    def _masked(self, name: str, caption: str) -> str:
        """Mask a caption's secrets here, where it enters, so that they are never uploaded, trained on or stored."""
        masked = self._redactor.caption(caption)
        if masked != caption:
            self._unmasked_captions[name, masked] = caption
        return masked

    def _raise_problems(self, scanned: list[ScannedDataset], *, has_items: bool) -> None:
        """Raise for fatal problems, and for bad files unless they may be skipped and some good ones are left."""
        may_skip = self._dataset.skip_bad_files
        if has_items and not may_skip:
            self.skippable = list(self._bad)
        problems = list(self._fatal)
        if self._bad and not (may_skip and has_items):
            problems += [*self._matching.lone_control_sentences(), *bad_file_sentences(self._bad)]
            raise BadFilesError(join_problems(problems, _MOST_PROBLEMS), as_entries(reasons_of(self._bad)), scanned)
        if problems:
            raise JobError("dataset", join_problems(problems, _MOST_PROBLEMS))

    def _nothing_to_train(self) -> JobError:
        subset = self._subset
        listing = subset.listing
        texts = {*listing.captions, *listing.tables, *listing.tomls, *listing.unknown}
        reasons = (reason for name, reason in self._skipped.items() if name not in texts)
        fix = next(reasons, "add images to it")
        where = f"{param_name('dataset_path')} {subset.root}"
        if subset.root.is_relative_to(self._settings.state_dir):
            where = "The dataset"
        if subset.target_prefix:
            where = f"The dataset's folder {subset.target_prefix}"
        return JobError("dataset", f"{where} has nothing to train on: {fix}.")
