"""Reading the dataset .toml of kohya's sd-scripts or of musubi-tuner as subsets."""

import os
import posixpath
import re
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lorapod.core.errors import JobError, join_problems
from lorapod.core.settings import absolute_path
from lorapod.core.urls import is_link
from lorapod.core.validation import describe_problem, format_value
from lorapod.data.captions.caption_files import caption_suffixes, tidy_caption
from lorapod.data.layout import toml_keys
from lorapod.data.layout.subset import MOST_SUBSETS, DatasetSource, Subset
from lorapod.data.layout.toml_paths import TomlPaths, name_in
from lorapod.data.layout.toml_tables import read_table, read_text
from lorapod.data.listing import Listing, list_folder
from lorapod.data.origin import SubsetOrigin
from lorapod.data.walk import plain_name, stem_of

_TOML_BYTES = 2**20
_DATASETS = re.compile(r"^\s*(\[\[\s*datasets\b|datasets\s*=\s*\[\s*\{)", re.MULTILINE)
_Table = dict[str, Any]


def is_toml_file(source: str) -> bool:
    """Tell whether a dataset's source is a .toml on this machine."""
    return source.lower().endswith(".toml") and not is_link(source) and os.path.isfile(absolute_path(source))  # noqa: PTH113


def subsets_of_file(source: DatasetSource, whole: Subset) -> list[Subset]:
    """Read the .toml that is given as the dataset. Unless it was downloaded, it may name any allowed folder."""
    toml = whole.root
    if not _is_dataset_toml(toml):
        raise JobError(
            "dataset",
            f"{plain_name(toml.name)} has no [[datasets]], so it is not a dataset's .toml. If it is a training config, "
            "give the file that its dataset_config names, or the folder of images.",
        )
    is_downloaded = toml.is_relative_to(source.settings.state_dir)
    return _Reader(source, whole, TomlPaths(source, toml, toml.parent, confined=is_downloaded)).subsets()


def subsets_in_folder(source: DatasetSource, whole: Subset, everything: Listing) -> list[Subset]:
    """Read the dataset .toml that lies in a folder, if there is one. It can name nothing outside that folder."""
    names = sorted(name for name, path in everything.tomls.items() if _is_dataset_toml(Path(path)))
    unread = "only a .toml with [[datasets]] is read, so give any training settings as params"
    everything.skipped |= {name: unread for name in everything.tomls if name not in names}
    if not names:
        return []
    if len(names) > 1:
        raise JobError(
            "dataset",
            f"The dataset has several .toml files of datasets, such as {names[0]} and {names[1]}. Keep one, or give "
            "one of them as the dataset.",
        )
    reader = _Reader(source, whole, TomlPaths(source, Path(everything.tomls[names[0]]), whole.root, confined=True))
    subsets = reader.subsets()
    subsets[0].listing.skipped |= reader.left_out(everything)
    return subsets


def _is_dataset_toml(path: Path) -> bool:
    try:
        return _DATASETS.search(read_text(path, _TOML_BYTES)) is not None
    except ValueError:
        return False


class _Reader:
    """Reads one .toml. `whole` is the source as the request gives it, with any controls and masks."""

    def __init__(self, source: DatasetSource, whole: Subset, paths: TomlPaths) -> None:
        self._source = source
        self._whole = whole
        self._paths = paths
        self._name = plain_name(paths.toml.name)
        self._was_found = whole.root != paths.toml  # in a folder, and not given as the dataset
        self._problems: list[str] = []
        self._overridden: set[str] = set()
        self._texts: dict[Path, str] = {}  # each folder and table that is used, and how the .toml writes it
        self._subsets: list[Subset] = []
        self._has_one_folder = False

    def subsets(self) -> list[Subset]:
        tables = list(self._tables())
        folders = {str(table[key]) for table in tables for key in toml_keys.FOLDERS if key in table}
        self._has_one_folder = len(folders) == 1
        if not 0 < len(tables) <= MOST_SUBSETS:
            raise self._error(f"It must have from 1 to {MOST_SUBSETS} subsets.")
        for table in tables:
            problems = list(toml_keys.problems_of(table, self._source))
            self._problems += problems
            if problems:
                continue
            table.update({key: tidy_caption(table[key]) for key in toml_keys.CAPTION_PARTS if key in table})
            for keys in toml_keys.dataset_keys(table, self._source):
                if len(self._subsets) == MOST_SUBSETS:
                    raise self._error(f"It must have at most {MOST_SUBSETS} subsets and lengths of clips.")
                self._add(table, keys)
        if self._problems:
            raise self._error(*dict.fromkeys(self._problems))
        first, *others = map(self._with_sharers, self._subsets)
        return [replace(first, problems=self._whole.problems, warnings=[self._summary(tables)]), *others]

    def left_out(self, everything: Listing) -> dict[str, str]:
        """Return the files of the folder that no subset uses, each with the reason."""
        root = self._paths.root
        used = {name_in(root, path) for path in self._texts}
        for subset in self._subsets:
            used |= {*subset.listing.media, *subset.listing.captions, *subset.listing.tables, *subset.listing.bad}
            used |= {name for row in subset.rows.values() for name in row.controls}
        partners = tuple(f"{name_in(root, path)}/" for subset in self._subsets for path in subset.partner_roots)
        stems = {stem_of(name) for subset in self._subsets for name in subset.rows}
        beside_rows = [name for name in everything.captions if stem_of(name) in stems]
        names = [*everything.pictures, *everything.tables, *everything.bad, *beside_rows]
        unused = [name for name in names if name not in used and not name.startswith(partners)]
        others = {name: reason for name, reason in everything.skipped.items() if name in everything.tomls}
        return dict.fromkeys(unused, f"{self._name} does not name this file or its folder") | others

    def _with_sharers(self, subset: Subset) -> Subset:
        """Tell a subset which other pictures take their controls or masks from the same folders."""
        sharers = {}
        for root in subset.partner_roots:
            pictures = (
                name for other in self._subsets if root in other.partner_roots for name in other.listing.pictures
            )
            sharers[root] = [name for name in pictures if name not in subset.listing.media]
        return replace(subset, sharers=sharers)

    def _error(self, *problems: str) -> JobError:
        heading = f"{self._name} cannot be used."
        if self._was_found:
            heading += " Fix it, or remove it to train on the folder without it."
        return JobError("dataset", join_problems([*self._whole.problems, heading, *problems], 20))

    def _tables(self) -> Iterator[_Table]:
        """Yield each subset's keys, with those that it inherits from its dataset and from [general]."""
        try:
            document = tomllib.loads(read_text(self._paths.toml, _TOML_BYTES))
        except (ValueError, RecursionError) as error:
            raise self._error(
                f"It is not valid TOML ({error}). Fix that line. A Windows path needs single quotes."
            ) from None
        general = document.pop("general", {})
        datasets = document.pop("datasets", [])
        self._problems += [f"{format_value(key)} is outside [general] and [[datasets]]. Remove it." for key in document]
        for dataset in self._as_tables("[[datasets]]", datasets):
            subsets = self._as_tables("[[datasets.subsets]]", dataset.pop("subsets", [{}]))
            inherited = self._as_tables("[general]", [general])[0] | dataset
            yield from (inherited | subset for subset in subsets)

    def _as_tables(self, header: str, value: Any) -> list[_Table]:
        if not (isinstance(value, list) and all(isinstance(table, dict) for table in value)):
            raise self._error(f"Write {header} with exactly these brackets, above its keys.")
        return value

    def _add(self, table: _Table, keys: _Table) -> None:
        """Add the subset that a table describes, or record its problems."""
        toml_key = {toml_keys.SAME_AS[key]: key for key in table if key in toml_keys.SAME_AS}
        try:
            settings, applied = self._source.with_keys(keys)
        except ValidationError as error:
            for problem in error.errors():
                key = str(problem["loc"][0])
                self._problems.append(describe_problem(toml_key.get(key, key), problem))
            return
        self._overridden |= {toml_key[key] for key in toml_key.keys() & keys.keys() - applied.keys() - {"is_reg"}}
        subset = replace(
            self._whole,
            settings=settings,
            origin=SubsetOrigin(
                keys=applied,
                reads_folder_names=False,
                subject=table.get("class_tokens", ""),
                caption_affixes=(table.get("caption_prefix", ""), table.get("caption_suffix", "")),
            ),
            pairs_by_name=self._source.model.needs_controls,
            lacks_affixes=True,
            problems=(),
        )
        if "is_reg" in applied:  # The request's controls and masks are the subject's.
            subset = replace(subset, control_roots=(), mask_root=None)
        listed = self._with_files(self._with_partners(subset, table), table)
        if listed:
            self._subsets.append(listed.with_own_paths())

    def _with_partners(self, subset: Subset, table: _Table) -> Subset:
        """Add the subset's controls or masks, unless the request gives its own."""
        model = self._source.model
        for key in toml_keys.PARTNER_FOLDERS:
            # For a LoRA, kohya reads conditioning images as masks.
            are_masks = key == "conditioning_data_dir" and not model.needs_controls
            if key not in table:
                continue
            if subset.mask_root if are_masks else subset.control_roots:
                self._overridden.add(key)
            elif are_masks:
                subset = replace(subset, mask_root=self._find(table, key))
            elif model.max_controls:
                subset = replace(subset, control_roots=list(filter(None, [self._find(table, key)])))
            else:
                self._problems.append(f"It sets {key}, but {model.key} takes no control images. Choose an edit model.")
        return subset

    def _with_files(self, subset: Subset, table: _Table) -> Subset | None:
        folder_key = next((key for key in toml_keys.FOLDERS if key in table), None)
        table_key = next((key for key in toml_keys.TABLES if key in table), None)
        folder = self._find(table, folder_key) if folder_key else None
        path = self._find(table, table_key) if table_key else None
        if path:
            try:
                root, listing, rows = read_table(path, folder, self._paths, self._source.settings.limits)
            except ValueError as problem:
                self._problems.append(f"{plain_name(path.name)} {problem}.")
                return None
            return replace(subset, root=root, listing=listing, rows=rows)
        if folder and not table_key:
            root = self._paths.root_for([folder])
            prefix = "" if folder == root else f"{name_in(root, folder)}/"
            suffixes = caption_suffixes(subset.settings)
            listing = list_folder(self._source.settings, folder, suffixes, prefix=prefix, subfolders=False)
            return replace(subset, root=root, listing=listing, target_prefix=prefix)
        if not (folder_key or table_key):
            self._problems.append("A dataset names no files. Add image_dir, image_directory or video_directory.")
        return None

    def _find(self, table: _Table, key: str) -> Path | None:
        """Return the folder or the table that a key names, or record why there is none."""
        text = table[key]
        path = self._paths.find(text, os.path.isfile if key in toml_keys.TABLES else os.path.isdir)
        if path is None and key in toml_keys.FOLDERS and self._has_one_folder and self._lies_among_pictures():
            path = self._paths.toml.parent  # The folder was renamed, or lost its name when it was zipped.
        if path is None:
            self._problems.append(self._paths.not_found(key, text))
            return None
        spelling = posixpath.normpath(text.strip().replace("\\", "/")).casefold()
        earlier = self._texts.setdefault(path, spelling)
        if not (f"/{earlier}".endswith(f"/{spelling}") or f"/{spelling}".endswith(f"/{earlier}")):
            self._problems.append(
                f"{key} {format_value(text)} and another path both lead to {plain_name(path.name)}. Write each path "
                f"relative to {self._name}."
            )
        return path

    def _lies_among_pictures(self) -> bool:
        """Tell whether the .toml was found in a dataset, in a folder of pictures."""
        folder = self._paths.toml.parent
        return self._was_found and bool(list_folder(self._source.settings, folder, subfolders=False).pictures)

    def _summary(self, tables: list[_Table]) -> str:
        sentences = [f"The dataset is read as {self._name} describes it."]
        if self._source.gives_batch_size and any("batch_size" in table for table in tables):
            self._overridden.add("batch_size")
        if self._overridden:
            sentences.append(f"The job's own settings win over its {', '.join(sorted(self._overridden))}.")
        harmless = sorted({key for table in tables for key in table} & toml_keys.HARMLESS)
        if harmless:
            sentences.append(f"These keys have no effect in lorapod: {', '.join(harmless)}.")
        return " ".join(sentences)
