"""Reading one upload on its own, with the reader that training uses. The dataset's list is not touched here."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset
from lorapod.config.schema import DatasetConfig
from lorapod.console.dataset.file_store import DatasetFiles
from lorapod.console.dataset.record import DatasetFile, DatasetItem, Role, WaitingFile
from lorapod.console.dataset.report import FileFate, UploadReport
from lorapod.core.errors import JobError, join_problems
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.core.threads import THREADS, prefetched
from lorapod.data import origin, pack_note
from lorapod.data.captions.caption_files import caption_suffixes
from lorapod.data.layout.layouts import subsets_of
from lorapod.data.layout.matching import Matching
from lorapod.data.layout.pair_names import find_pairs
from lorapod.data.layout.subset import DatasetSource, Subset
from lorapod.data.layout.subset_captions import SubsetCaptions
from lorapod.data.listing import Listing, list_folder
from lorapod.data.media import video
from lorapod.data.walk import folded, plain_name, stem_of, walk
from lorapod.data.windows import window_of
from lorapod.models import MODELS

CAPTION_SUFFIXES = caption_suffixes(DatasetConfig(folder_path="unused"))
_PHOTOS_OR_PAIRS = "flux2_klein_4b"  # a model for which the files' names decide
_ONLY_PAIRS = "qwen_image_edit_2511"
_CLIPS = "wan21_1b"  # Only a video model reads what a .toml says about frames.
_UNKNOWN = "this is not a picture, a clip or a caption"


def short_stem(name: str) -> str:
    return folded(stem_of(posixpath.basename(name)))


@dataclass
class ReadUpload:
    """The content of an upload. Its files are stored already."""

    concept: str
    items: list[DatasetItem] = field(default_factory=list)
    loose: list[WaitingFile] = field(default_factory=list)  # files that may belong to pictures of other uploads
    report: UploadReport = field(default_factory=UploadReport)


class UploadReader:
    """Reads one folder into an upload."""

    def __init__(self, files: DatasetFiles, upload: ReadUpload, *, for_edit: bool = False) -> None:
        self._files = files
        self._upload = upload
        self._report = upload.report
        self._for_edit = for_edit
        self._settings = Settings.from_env()
        self._model = MODELS[_ONLY_PAIRS if for_edit else _PHOTOS_OR_PAIRS]
        self._redactor = Redactor()
        self._taken: set[Path] = set()
        self._reasons: dict[str, str] = {}  # why files are left out, by name

    def read_pictures(self, root: Path, controls: Sequence[Path] = (), masks: Path | None = None) -> None:
        """Read a folder or a .toml in any layout. Raise JobError if the layout itself is at fault."""
        suffixes = {
            path.suffix.lower() for path in (root.rglob("*") if root.is_dir() else [root, *root.parent.glob("*/*")])
        }
        if ".toml" in suffixes and suffixes & video.SUFFIXES and not (controls or self._for_edit):
            self._model = MODELS[_CLIPS]
        paths = {"folder_path": str(root), "control_path": list(map(str, controls)), "mask_path": masks and str(masks)}
        process = parse_process(load_preset(self._model) | {"datasets": [paths]})
        source = DatasetSource(
            settings=self._settings,
            model=self._model,
            process=process,
            dataset=process.datasets[0],
            given_keys=[key for key, value in paths.items() if value],
            gives_batch_size=True,
            private_folders=(),
        )
        subsets = subsets_of(source, {})
        problems = [problem for subset in subsets for problem in subset.problems]
        if problems:
            raise JobError("dataset", join_problems(problems))
        for subset in subsets:
            self._read_subset(subset)
        if root.is_dir():
            self._report_the_rest(root)

    def read_partners(self, root: Path, role: Role) -> None:
        """Read a folder of 'before' images or of masks."""
        listing = list_folder(self._settings, root, CAPTION_SUFFIXES)
        self._keep_partners(listing.media, role)
        self._note_reasons(listing)
        self._reasons |= dict.fromkeys([*listing.captions, *listing.tables], "add captions with the pictures instead")
        self._report_the_rest(root)

    def _read_subset(self, subset: Subset) -> None:
        listing = subset.listing
        all_media = dict(listing.media)
        matching = Matching(self._settings, self._model, subset)
        self._report.notes += [*subset.warnings, *matching.warnings]
        lone: list[str] = []
        if subset.pairs_by_name and not subset.control_roots and (self._for_edit or matching.has_pairs):
            lone = find_pairs(list(all_media), must_be_pairs=self._for_edit).lone_controls
            self._keep_partners({name: all_media[name] for name in lone}, "before")
        captions = SubsetCaptions(subset, matching, self._settings.limits)
        layout = subset.origin
        if matching.is_one_pair_a_folder:
            layout = layout.model_copy(update={"reads_folder_names": False})
        if self._redactor.contains_secret(layout.model_dump_json()):
            raise JobError("dataset", "A caption in the .toml or a folder's name holds a token or key. Remove it.")

        names = [name for name in listing.media if name not in lone]
        measured = prefetched(
            lambda name: self._measure(name, Path(listing.media[name])), names, ahead=THREADS, threads=THREADS
        )
        for file in filter(None, measured):
            self._taken.add(Path(listing.media[file.name]))
            item = DatasetItem(file=file, concept=self._upload.concept, layout=layout)
            self._upload.items.append(self._with_partners(self._with_caption(item, captions), matching, listing))

        for folder in matching.folders:
            matched = {name for found in folder.matches.values() for name in found}
            lone_files = {name: path for name, path in folder.listing.media.items() if name not in matched}
            self._keep_partners(lone_files, "mask" if folder.kind == "mask" else "before")
        self._note_reasons(listing)
        self._keep_captions(listing, captions, names)
        self._reasons |= captions.orphans()
        for name, encoding in captions.files.guessed.items():
            self._report.notes.append(f"{name} is not UTF-8, and was read as {encoding}. Check its accents.")

    def _measure(self, name: str, path: Path) -> DatasetFile | None:
        return self._files.add_media(name, path, self._settings.limits.pixels)

    def _with_caption(self, item: DatasetItem, captions: SubsetCaptions) -> DatasetItem:
        try:
            written = captions.of(item.name)
        except ValueError as problem:
            self._report.notes.append(f"{item.name} {problem}.")
            return item
        caption = self._redactor.caption(written)
        if caption != written:
            self._report.notes.append(f"A token or key was removed from the caption of {item.name}.")
        return item.changed(caption=caption, uploaded_caption=caption)

    def _with_partners(self, item: DatasetItem, matching: Matching, listing: Listing) -> DatasetItem:
        if item.name in listing.bad:  # It is not clear which files are its own.
            self._report.notes.append(f"{item.name} {listing.bad[item.name]}.")
            return item
        controls = [self._partner(control.name, control.path) for control in matching.controls.get(item.name, ())]
        mask_path = matching.masks.get(item.name)
        mask = self._partner(plain_name(mask_path.name), mask_path) if mask_path else None
        for file in filter(None, [*controls, mask]):
            self._report.say(file.name, FileFate.PAIRED, f"it belongs to {item.name}")
        return item.changed(controls=tuple(filter(None, controls)), mask=mask)

    def _partner(self, name: str, path: Path) -> DatasetFile | None:
        file = self._measure(name, path)
        if file is None:
            return None
        self._taken.add(path)
        if file.problem or file.is_clip:
            self._report.say(name, FileFate.LEFT_OUT, f"the file {file.problem or 'is a clip: use a picture'}")
            return None
        return file

    def _keep_partners(self, paths: Mapping[str, str], role: Role) -> None:
        for name, path in paths.items():
            file = self._partner(name, Path(path))
            if file:
                self._upload.loose.append(WaitingFile(file=file, role=role, concept=self._upload.concept))

    def _keep_captions(self, listing: Listing, captions: SubsetCaptions, pictures: list[str]) -> None:
        """Keep the text files that are, or may be, about pictures which this upload lacks."""
        used = set(captions.used.values())
        left_out = dict(captions.orphans())
        stems = {short_stem(name) for name in pictures if name not in listing.unknown}
        for name, path in (listing.captions | listing.tables).items():
            is_table = name in listing.tables
            is_for_these = bool({short_stem(name), short_stem(stem_of(name))} & stems)
            if Path(path) in self._taken:
                continue
            if name in used or (stems and name not in left_out and name not in listing.bad):
                self._taken.add(Path(path))
                self._report.say(name, FileFate.CAPTION_TAKEN)
                if not (is_table and captions.files.missing_files):
                    continue
            elif is_for_these and (is_table or not captions.files.is_orphan(name)):
                continue
            self._taken.add(Path(path))
            file = self._files.add(name, Path(path))
            related = stems if is_table else stems & {short_stem(name), window_of(short_stem(name))[0]}
            self._upload.loose.append(
                WaitingFile(file=file, role="caption", concept=self._upload.concept, came_with=tuple(sorted(related)))
            )

    def _note_reasons(self, listing: Listing) -> None:
        self._reasons |= listing.skipped | {name: f"the file {problem}" for name, problem in listing.bad.items()}

    def _report_the_rest(self, root: Path) -> None:
        for name, entry in walk(root):
            is_lorapods = name in (pack_note.NAME, origin.PACKED_NAME)
            if entry.is_dir() or is_lorapods or Path(entry.path) in self._taken:
                continue
            if name.lower().endswith(".toml") and name not in self._reasons:
                self._report.notes.append(f"The pictures are trained as {name} says.")
            else:
                self._report.say(name, FileFate.LEFT_OUT, self._reasons.get(name, _UNKNOWN))
