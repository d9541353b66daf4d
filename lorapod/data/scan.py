"""Finding a dataset's files, captions and controls, and naming what is wrong with them."""

import collections
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.data import images, video
from lorapod.data.buckets import Size, bucket_size
from lorapod.errors import JobError, listed
from lorapod.files import read_text
from lorapod.jobfile.schema import Dataset, Process
from lorapod.models import Model
from lorapod.outputs import is_preview
from lorapod.settings import absolute

# Made by ostris/ai-toolkit or by archivers, and never training data.
_SKIPPED_FOLDERS = frozenset({"_controls", "_latent_cache", "_t_e_cache", "__MACOSX"})
_UNREAD_PICTURES = frozenset({".heic", ".heif", ".avif", ".tif", ".tiff", ".bmp", ".gif", ".jxl"})
_MOST_REPORTED = 50
_MANY_TOKENS = 33_000


@dataclass(frozen=True, kw_only=True)
class Item:
    path: Path
    width: int
    height: int
    caption: str  # before the trigger word goes in
    controls: tuple[Path, ...]
    clip: video.Clip | None


@dataclass(frozen=True, kw_only=True)
class ScannedDataset:
    settings: Dataset
    items: list[Item]
    skipped: list[dict[str, str]]
    warnings: list[str]

    def frames_of(self, item: Item) -> int:
        return video.fit_frames(self.settings.num_frames) if item.clip else 1

    def buckets_of(self, item: Item, model: Model) -> list[Size]:
        size = (item.width, item.height)
        return [bucket_size(size, resolution, model.side_multiple) for resolution in self.settings.resolution]


class _BadFileError(Exception):
    pass


def scan_datasets(model: Model, process: Process) -> list[ScannedDataset]:
    return [_scan(model, dataset) for dataset in process.datasets]


def dataset_report(model: Model, datasets: list[ScannedDataset]) -> dict[str, Any]:
    buckets = collections.Counter(
        (*size, dataset.frames_of(item))
        for dataset in datasets
        for item in dataset.items
        for size in dataset.buckets_of(item, model)
    )
    return {
        "count": sum(len(dataset.items) for dataset in datasets),
        "skipped": [entry for dataset in datasets for entry in dataset.skipped][:_MOST_REPORTED],
        "buckets": [
            {"width": width, "height": height, "frames": frames, "count": count}
            for (width, height, frames), count in buckets.most_common(_MOST_REPORTED)
        ],
        "warnings": [warning for dataset in datasets for warning in dataset.warnings],
    }


def _scan(model: Model, dataset: Dataset) -> ScannedDataset:
    root = _folder("dataset_path", dataset.folder_path)
    control_roots = [_folder("control_path", folder) for folder in dataset.control_folders]
    controls = [_by_stem(folder) for folder in control_roots]
    items, skipped, problems = [], [], []
    no_clips = (
        "set num_frames, to 33 say, to train on clips" if model.kind == "video" else f"{model.key} takes no clips"
    )
    for path in _files(root, leave_out=set(control_roots)):
        name, suffix = path.relative_to(root), path.suffix.lower()
        if is_preview(path):
            skipped.append({"file": str(name), "reason": "they are previews from an earlier job"})
        elif suffix in _UNREAD_PICTURES:
            skipped.append(
                {"file": str(name), "reason": f"{suffix} files are not read, so convert them to JPEG or PNG"}
            )
        elif suffix in video.SUFFIXES and dataset.num_frames == 1:
            skipped.append({"file": str(name), "reason": no_clips})
        elif suffix in images.SUFFIXES | video.SUFFIXES:
            try:
                items.append(_item(path, dataset, _controls_of(name, controls)))
            except _BadFileError as problem:
                problems.append(f"{name} {problem}.")
    if problems:
        raise JobError("dataset", f"In {root}: {listed(problems, 20)}")
    if not items:
        fix = skipped[0]["reason"] if skipped else "put JPEG, PNG or WebP pictures in it"
        raise JobError("dataset", f"dataset_path {root} has nothing to train on: {fix}.")
    reasons = collections.Counter(entry["reason"] for entry in skipped)
    warnings = [f"{count} file(s) in {root} were left out: {reason}." for reason, count in reasons.items()]
    if (frames := video.fit_frames(dataset.num_frames)) != dataset.num_frames:
        warnings.append(f"num_frames {dataset.num_frames} became {frames}, as clips must have 4n+1 frames.")
    scanned = ScannedDataset(settings=dataset, items=items, skipped=skipped, warnings=warnings)
    sizes = (size for item in items if item.clip for size in scanned.buckets_of(item, model))
    if (tokens := max((w * h // 256 * (frames // 4 + 1) for w, h in sizes), default=0)) > _MANY_TOKENS:
        warnings.append(
            f"The largest clips make {tokens:,} tokens, more than Wan's own 81 frames at 480p, and may not fit "
            "the card: lower resolution, to 632 say, or num_frames."
        )
    return scanned


def _folder(field: str, text: str) -> Path:
    if re.match(r"\w+://", text):
        raise JobError("dataset", f"{field} is a link, which this version cannot fetch: give a folder on the worker.")
    folder = absolute(text)
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        state = "is a file" if os.path.lexists(folder) else "does not exist"
        raise JobError("dataset", f"{field} {folder} {state}: give the path of a folder of pictures on the worker.")
    return folder


def _files(root: Path, leave_out: set[Path]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise JobError("dataset", f"{error.filename} cannot be read ({error.strerror}): check its permissions.")

    seen = set()  # real paths, as a link may lead back to a folder above it
    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(parent)
        seen.add(here.resolve())
        folders[:] = sorted(
            name
            for name in folders
            if not (name.startswith(".") or name in _SKIPPED_FOLDERS)
            and here / name not in leave_out
            and (here / name).resolve() not in seen
        )
        yield from (here / name for name in sorted(names) if not name.startswith("."))


def _by_stem(folder: Path) -> dict[Path, Path]:
    pictures = (path for path in _files(folder, set()) if path.suffix.lower() in images.SUFFIXES)
    return {path.relative_to(folder).with_suffix(""): path for path in pictures}


def _controls_of(name: Path, folders: list[dict[Path, Path]]) -> tuple[Path, ...]:
    """A control has the picture's stem, in the same subfolder or at the top of its folder."""
    matches = (folder.get(name.with_suffix("")) or folder.get(Path(name.stem)) for folder in folders)
    found = tuple(path for path in matches if path)
    if folders and not found:
        raise _BadFileError(f"has no control picture: put one named {name.stem} in control_path")
    for path in found:
        try:
            images.image_size(path)
        except images.ERRORS:
            raise _BadFileError(f"has a control picture that cannot be read: replace {path}") from None
    return found


def _item(path: Path, dataset: Dataset, controls: tuple[Path, ...]) -> Item:
    try:
        if not path.is_file():
            raise ValueError("not a regular file")
        clip = video.probe_clip(path) if path.suffix.lower() in video.SUFFIXES else None
        width, height = clip.size if clip else images.image_size(path)
    except images.ERRORS as error:
        raise _BadFileError(f"cannot be read ({error}): replace or remove it") from None
    if clip:
        has = len(clip.times) if dataset.shrink_video_to_frames else clip.frames_at(dataset.fps)
        if has < video.fit_frames(dataset.num_frames):
            rate = "" if dataset.shrink_video_to_frames else f" at {dataset.fps:g} fps"
            raise _BadFileError(
                f"has only {has} frames{rate}: lower num_frames to {(has - 1) // 4 * 4 + 1} or remove it"
            )
    caption = _caption(path.with_name(f"{path.stem}.{Path(dataset.caption_ext.lstrip('.')).name}"))
    return Item(
        path=path, width=width, height=height, caption=caption or dataset.default_caption, controls=controls, clip=clip
    )


def _caption(path: Path) -> str:
    try:
        return read_text(path).strip() if path.is_file() else ""
    except UnicodeError:
        raise _BadFileError(f"has a caption that is not UTF-8: save {path.name} as UTF-8") from None
    except OSError as error:
        raise _BadFileError(f"has a caption that cannot be read ({error.strerror}): check {path.name}") from None
