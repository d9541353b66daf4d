"""Giving each file of a subset its controls and its mask."""

import collections
import difflib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lorapod.core.advice import Advice, param_name
from lorapod.core.allowed_paths import is_allowed
from lorapod.core.settings import Settings
from lorapod.data.captions.caption_files import caption_suffixes
from lorapod.data.dataset_warnings import name_some
from lorapod.data.decode import Candidate
from lorapod.data.layout.pair_names import NamedPairs, bare_stem, caption_aliases, find_pairs
from lorapod.data.layout.subset import Subset
from lorapod.data.layout.toml_paths import name_in
from lorapod.data.listing import Listing, list_folder
from lorapod.data.media.images import is_picture
from lorapod.data.media.mask_pixels import looks_like_mask
from lorapod.data.pairs import NameIndex, Partners, control_folder_in, is_half_of_pairs
from lorapod.data.walk import folded, plain_name, stem_of
from lorapod.models import Model

_SIDECAR = re.compile(r"(.+)-(mask|cond)label", re.IGNORECASE)  # OneTrainer's
_MASK_NAME = re.compile(r"(.+)[ _.-]mask$", re.IGNORECASE)
_MOST_NEAR_MISSES = 100  # looking for one takes time in proportion to the unmatched controls
_PartnerKind = Literal["control image", "mask"]  # as messages call it


@dataclass(frozen=True)
class Control:
    name: str  # relative to the dataset's root, or else starting with its own folder
    path: Path


@dataclass(frozen=True)
class PartnerFolder:
    """A folder of controls or of masks."""

    kind: _PartnerKind
    prefix: str  # what messages put before the names of its files
    listing: Listing
    matches: dict[str, list[str]]  # its files, by target


class Matching:
    """Matches a subset's files. It removes from the subset's listing all media that is not to be trained on."""

    def __init__(self, settings: Settings, model: Model, subset: Subset) -> None:
        self._settings = settings
        self._model = model
        self._subset = subset
        self._listing = subset.listing
        self._lone_controls: list[str] = []
        self._example = ""  # of a pair that was found by its names
        self.controls: dict[str, list[Control]] = collections.defaultdict(list)
        self.masks: dict[str, Path] = {}
        self.folders: list[PartnerFolder] = []
        self.caption_aliases: dict[str, list[str]] = {}  # of each pair that was found by its names
        self.has_pairs = bool(subset.control_roots)
        self.problems: list[str] = []  # those that skipping a file cannot fix
        self.warnings: list[str] = []

        self._drop_non_targets()
        self._take_sidecar_masks()
        if not (subset.control_roots or subset.settings.control_folders):
            self._find_controls()
        self._drop_sidecar_controls()
        for root in subset.control_roots:
            self._match_folder("control image", root)
        if subset.mask_root:
            self._match_folder("mask", subset.mask_root)
        self._check_control_counts()
        self._near_misses = self._find_near_misses()

    @property
    def is_one_pair_a_folder(self) -> bool:
        """Whether each pair has a folder of its own. A number in its name then counts pairs, and not repeats."""
        folders = set(map(posixpath.dirname, self.caption_aliases))
        return bool(folders) and len(folders) == len(self.caption_aliases)

    def candidates(self) -> Iterator[Candidate]:
        for name, path in self._listing.media.items():
            yield Candidate(
                name=name,
                path=Path(path),
                has_media_suffix=name not in self._listing.unknown,
                controls=[control.path for control in self.controls.get(name, ())],
                mask=self.masks.get(name),
            )

    def without_control(self, name: str) -> str:
        """Finish the sentence "<file> ..." for a file that has no control image."""
        missing = f"has no {Advice.CONTROL_PICTURE}"
        if name in self._near_misses:
            return f"{missing}, and {self._near_misses[name]} matches no image: if they are a pair, rename one of them"
        if self._example:
            other_fix = "" if self._model.needs_controls else ", or move it to a dataset of plain images"
            return f"{missing} or result: name the two as in {self._example}{other_fix}"
        return f"{missing}: add one with the same file name"

    def lone_control_sentences(self) -> list[str]:
        """Name the controls that match nothing and are no near miss, if there are files that lack a control."""
        named = set(self._near_misses.values())
        names = [name for name in self._lone_controls if name not in named]
        if not (names and self._uncontrolled()):
            return []
        return [f"These control images match no image: {name_some(names, 20)}."]

    def _leave_out(self, name: str, reason: str) -> None:
        del self._listing.media[name]
        if name not in self._listing.unknown:
            self._listing.skipped[name] = reason

    def _drop_non_targets(self) -> None:
        prefix = self._subset.target_prefix
        for name in list(self._listing.media):
            if not name.startswith(prefix):
                self._leave_out(name, f"only the images in {prefix} are trained")

    def _sidecars(self, kind: str) -> dict[str, str]:
        """Return the files of one of OneTrainer's kinds, each with the stem of its image."""
        matches = ((name, _SIDECAR.fullmatch(stem_of(name))) for name in self._listing.pictures)
        return {name: match[1] for name, match in matches if match and match[2].lower() == kind}

    def _masks_as_fal_names_them(self) -> dict[str, str]:
        """Return each `x_mask` with the stem of its image. A photo may have such a name too, so its pixels decide."""
        pictures = self._listing.pictures
        stems = {folded(stem_of(name)) for name in pictures}
        matches = ((name, _MASK_NAME.fullmatch(stem_of(name))) for name in pictures)
        return {
            name: match[1]
            for name, match in matches
            if match
            and folded(match[1]) in stems
            and looks_like_mask(Path(self._listing.media[name]), self._settings.limits.pixels)
        }

    def _take_sidecar_masks(self) -> None:
        stems = self._sidecars("mask") | self._masks_as_fal_names_them()
        if not stems:
            return
        paths = {name: Path(self._listing.media.pop(name)) for name in stems}
        index = NameIndex((stem, name) for name, stem in stems.items())
        for name in [] if self._subset.mask_root else self._listing.pictures:
            matches = index.find(stem_of(name))
            if len(matches) > 1:
                self._listing.bad[name] = f"has two masks, {matches[0]} and {matches[1]}: keep one"
            if matches:
                self.masks[name] = paths[matches[0]]
        reason = "this mask matches no image: give it its image's name, followed by -masklabel"
        if self._subset.mask_root:
            reason = "the masks are taken from the dataset's folder of masks"
        self._listing.skipped |= dict.fromkeys(index.unused, reason)

    def _drop_sidecar_controls(self) -> None:
        for name in self._sidecars("cond"):
            self._leave_out(name, "this is a conditioning image of OneTrainer, which only a dataset of pairs uses")

    def _find_controls(self) -> None:
        """Take the controls from the subset's table, or from among its files."""
        model = self._model
        for name, row in self._subset.rows.items():
            if row.controls:
                self.controls[name] = [Control(*control) for control in row.controls.items()]
                self.has_pairs = True
        if self._subset.pairs_by_name:
            self._weigh(find_pairs(self._listing.pictures, must_be_pairs=model.needs_controls))
        if self.has_pairs:
            return
        if model.needs_controls:
            self.problems.append(
                f"{param_name('control_path')} is missing. {model.key} needs a 'before' image for each image: with "
                f"the same name in {param_name('control_path')}, in before/ beside after/, or named as in "
                "x_before.jpg and x_after.jpg."
            )
        elif model.max_controls and not (self._subset.problems or self._subset.origin.keys):
            self._check_for_forgotten_pairs()

    def _weigh(self, pairs: NamedPairs) -> None:
        """Decide whether files that are named as pairs are meant as pairs, and say so wherever that is in doubt."""
        model = self._model
        total = len(self._listing.pictures)
        paired = len(pairs.paired)
        example = next((f"{controls[0]} and {target}" for target, controls in pairs.controls.items()), "")
        if model.needs_controls:
            if paired or 0 < len(pairs.lone_controls) < total:
                self._take(pairs, example)
        elif model.max_controls and paired and 2 * paired >= total:
            self._take(pairs, example)
            self.warnings.append(
                f"The images are named as pairs, such as {example}, so the job learns an edit from the first to the "
                "second. To train on them as plain images, rename them."
            )
        elif model.max_controls and paired:
            self.warnings.append(
                f"Only {paired} of {total} images are named as pairs, such as {example}, so all are trained as plain "
                "images. To learn an edit, give the pairs as a dataset of their own."
            )
        elif model.max_controls and 0 < total <= 2 * len(pairs.lone_controls) < 2 * total:
            self.warnings.append(
                f"Images such as {pairs.lone_controls[0]} are named as control images, but match no other image, so "
                "all are trained as plain images. To learn an edit, give both sides of a pair the same name."
            )
        elif paired and paired == total and pairs.marks_both_sides:
            self.warnings.append(
                f"The images are named as pairs, such as {example}, but {model.key} takes no control images, so all "
                "are trained as plain images. To learn an edit, choose an edit model."
            )

    def _take(self, pairs: NamedPairs, example: str) -> None:
        media = self._listing.media
        self.has_pairs = True
        self._example = example
        for target, names in pairs.controls.items():
            self.controls[target] = [Control(name, Path(media[name])) for name in names]
            self.caption_aliases[target] = caption_aliases(target)
        for target, (first, second) in pairs.clashes.items():
            self._listing.bad[target] = f"has two control images, {first} and {second}: keep one"
        for name in pairs.paired - pairs.controls.keys():
            del media[name]
        for name in pairs.lone_controls:
            self._leave_out(name, "this control image matches no image: name the two alike")
        self._lone_controls += pairs.lone_controls

    def _check_for_forgotten_pairs(self) -> None:
        """Refuse a dataset that seems meant as pairs, for a model that would also train on it as plain images."""
        controls_name = param_name("control_path")
        root = self._subset.root
        folder = next(filter(None, map(control_folder_in, self._listing.pictures)), None)
        if folder:
            self.problems.append(
                f"The dataset has {folder}/, but no after/ or target/ beside it. To learn an edit, move the results "
                f"there, or give the folder as {controls_name}. To train on its images too, rename the folder."
            )
        elif is_allowed(root.parent, self._settings.allowed_roots) and is_half_of_pairs(root):
            self.problems.append(
                f"{controls_name} is missing, but the dataset is {root.name}/, with control images beside it. To learn "
                f"an edit, give their folder as {controls_name}. To train on {root.name}/ alone, rename it."
            )

    def _match_folder(self, kind: _PartnerKind, root: Path) -> None:
        subset = self._subset
        listing = list_folder(self._settings, root, caption_suffixes(subset.settings))
        is_inside = root != subset.root and root.is_relative_to(subset.root)
        prefix = f"{name_in(subset.root, root) if is_inside else plain_name(root.name)}/"
        self._listing.bad |= {prefix + name: problem for name, problem in listing.bad.items()}
        self._listing.skipped |= {prefix + name: reason for name, reason in listing.skipped.items()}
        pictures = [name for name, path in listing.media.items() if name not in listing.unknown or is_picture(path)]
        targets = {name: name.removeprefix(subset.target_prefix) for name in self._listing.media}
        sharers = subset.sharers.get(root, ())
        keys = {name: name for name in targets} if sharers else targets  # Only their folders tell subsets apart.
        partners = Partners(pictures, [*keys.values(), *sharers])
        matches = {name: partners.of(key) for name, key in keys.items()}
        their_matches = {name: partners.of(name) for name in sharers}
        for name, found in matches.items():
            if len(found) > 1:
                self._listing.bad[name] = f"has two {kind}s, {found[0]} and {found[1]}: keep one"
                matches[name] = found[:1]
        unmatched = {name: targets[name] for name in self._listing.pictures if not matches[name]}
        their_unmatched = {name: posixpath.basename(name) for name in sharers if not their_matches[name]}
        is_numbered = kind == "control image"
        matches |= loose_matches(unmatched, partners.orphans, numbered=is_numbered)
        their_matches |= loose_matches(their_unmatched, partners.orphans, numbered=is_numbered)

        for name, found in matches.items():
            if found and kind == "mask":
                self.masks[name] = Path(listing.media[found[0]])
            elif found:
                self.controls[name] += [Control(prefix + file, Path(listing.media[file])) for file in found]
        used = {file for found in matches.values() for file in found}
        theirs = {file for found in their_matches.values() for file in found} - used
        orphans = [prefix + name for name in partners.orphans if name not in used and name not in theirs]
        self._listing.skipped |= dict.fromkeys(
            orphans, f"this {kind} matches no image: give it the same name as its image"
        )
        if kind == "control image":
            self._lone_controls += orphans
        their_stems = {base for file in theirs for base in (file, stem_of(file))}
        own_listing = listing.only(lambda name: stem_of(name) not in their_stems)
        self.folders.append(PartnerFolder(kind, prefix, own_listing, matches))

    def _check_control_counts(self) -> None:
        model = self._model
        if self._subset.problems:  # Too many control folders are among them.
            return
        if self.has_pairs and not model.max_controls:
            self.problems.append(f"The dataset has control images, but {model.key} takes none. Choose an edit model.")
            return
        for name, controls in self.controls.items():
            if len(controls) > model.max_controls:
                problem = f"has {len(controls)} control images, but {model.key} takes at most {model.max_controls}"
                self._listing.bad.setdefault(name, f"{problem}: remove the others")

    def _uncontrolled(self) -> list[str]:
        return [name for name in self._listing.pictures if self.has_pairs and not self.controls.get(name)]

    def _find_near_misses(self) -> dict[str, str]:
        """For each file without a control, find the unmatched control whose name is most like its own."""
        lone = {_likeness_key(name): name for name in self._lone_controls[: 10 * _MOST_NEAR_MISSES]}
        misses = {}
        for name in self._uncontrolled()[:_MOST_NEAR_MISSES]:
            for key in difflib.get_close_matches(_likeness_key(name), lone, n=1, cutoff=0.5):
                misses[name] = lone.pop(key)
        return misses


def _likeness_key(name: str) -> str:
    return folded(posixpath.basename(bare_stem(name)))


def loose_matches(targets: dict[str, str], orphans: list[str], *, numbered: bool) -> dict[str, list[str]]:
    """Match what is left of two folders, whose files may also carry their side: `x_after` and `x_before`, or `x_mask`.

    With `numbered`, the files `x_0` and `x_1` are the controls of `x`, as in musubi-tuner.
    """
    by_stem = collections.defaultdict(list)
    by_numbered_stem = collections.defaultdict(list)
    for name in orphans:
        by_stem[folded(_MASK_NAME.sub(r"\1", bare_stem(name)))].append(name)
        match = re.fullmatch(r"(.+)_(\d{1,4})", stem_of(name))
        if match and numbered:
            by_numbered_stem[folded(match[1])].append((int(match[2]), name))
    matches = {}
    for name, target in targets.items():
        marked = by_stem.get(folded(bare_stem(target)), [])
        in_order = [file for _, file in sorted(by_numbered_stem.get(folded(stem_of(target)), []))]
        matches[name] = marked if len(marked) == 1 else in_order
    return matches
