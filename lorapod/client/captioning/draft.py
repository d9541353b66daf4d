"""A `caption` request on this computer: the items that need a caption, what is sent of them, and their files.

A worker gets only a small JPEG of each such item, under a number. So no name, metadata or existing caption is sent.
"""

import asyncio
import collections
import io
import os
import posixpath
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.client.sync import wait
from lorapod.config.request import parse_request
from lorapod.core.errors import JobError
from lorapod.core.file_names import disk_name, path_below
from lorapod.core.files import atomic_write
from lorapod.core.redact import Redactor
from lorapod.core.results import with_metadata
from lorapod.core.settings import Settings, absolute_path
from lorapod.core.threads import THREADS, prefetched
from lorapod.core.urls import is_link
from lorapod.data.captions.auto_captions import (
    caption_file_names,
    caption_prefixes,
    captioned_frame,
    picture_to_caption,
    wording_of,
)
from lorapod.data.captions.caption_wording import Wording
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.walk import plain_name
from lorapod.preflight.captions import check_caption_request, refuse_pairs, refuse_too_many
from lorapod.preflight.dataset import fetch_and_scan, sources_of
from lorapod.run_state.fingerprint import digest

_JPEG_QUALITY = 90
_BLANK_BYTES = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # with those of the byte-order marks


@dataclass(frozen=True)
class _Target:
    item: Item
    wording: Wording
    sent_name: str
    file: Path
    spare_file: Path  # for when `file` cannot be written


class CaptionDraft:
    """A checked request with its scanned dataset. `scratch` is a folder that the caller deletes afterwards.

    Attributes:
        folders: Where the captions go.
        kept: The number of items that keep the caption which they have.
        replaced: The number of items whose caption is replaced.
    """

    def __init__(
        self, settings: Settings, request: dict[str, Any], scratch: Path, out: Path | str | None, *, overwrite: bool
    ) -> None:
        self.job = check_caption_request(settings, parse_request(request, settings.forced_params), Redactor())
        self._scratch = scratch
        self._overwrite = overwrite
        sources = [source for source, _ in sources_of(self.job.block)]
        if self.job.params.dataset_files is None and not (is_link(sources[0]) or os.path.lexists(sources[0])):
            advice = "Give a folder or an archive on this computer, or a link."
            is_default = sources[0] == str(settings.workspace / "dataset")
            problem = "There is no dataset." if is_default else f"{sources[0]} is not on this computer."
            raise JobError("dataset", f"{problem} {advice}")
        _, datasets = wait(fetch_and_scan(self.job, scratch / "dataset", settings, asyncio.Event()))
        refuse_pairs(datasets)

        self.warnings = [warning for dataset in datasets for warning in dataset.warnings]
        self.folders: list[Path] = []
        self._targets: dict[Path, _Target] = {}  # by file, because two subsets may have the same picture
        self._kept_files: set[Path] = set()
        own_folder = absolute_path(out) if out else self._default_folder(sources[0])
        for dataset, prefix in zip(datasets, caption_prefixes(datasets), strict=True):
            self._add_targets(dataset, own_folder / prefix, may_be_beside=not out)
        targets = self._targets.values()
        self.count = len(targets)
        refuse_too_many(self.count)
        self.kept = len(self._kept_files)
        self.replaced = sum(bool(target.item.caption) or _has_text(target.file) for target in targets)
        if self.kept and self.job.params.caption == "all":
            self.warnings.append('caption is "all", but existing captions are kept. Pass --overwrite to replace them.')

    def pack(self) -> tuple[dict[str, Any], list[Path]]:
        """Return the params for a worker, and an archive for each of their `config.datasets`."""
        params = self.job.params
        groups = collections.defaultdict(list)
        for target in self._targets.values():
            groups[target.wording].append(target)
        has_style = any(wording.kind == "style" for wording in groups)
        configs = [
            {"trigger_word": wording.trigger or None, "is_reg": has_style and wording.kind == "plain"}
            for wording in groups
        ]
        archives = []
        for number, targets in enumerate(groups.values()):
            archives.append(self._scratch / f"pictures-{number}.zip")
            with zipfile.ZipFile(archives[-1], "w") as archive:
                for name, content in prefetched(_small_copy, targets, ahead=THREADS, threads=THREADS):
                    archive.writestr(name, content)
        sent = {"caption_for": "style" if has_style else "subject", "max_seconds": params.max_seconds}
        sent = with_metadata(sent, params.metadata)
        return sent | {"num_frames": 1, "config": {"datasets": configs}}, archives

    def write(self, captions: Mapping[str, str]) -> dict[str, str]:
        """Write the captions of a worker's result, and return them by the path of their file."""
        by_sent_name = {posixpath.basename(name): text for name, text in captions.items()}
        written = {}
        for target in self._targets.values():
            text = by_sent_name.get(target.sent_name)
            if not text or (_has_text(target.file) and not self._overwrite):  # the user may have written one since
                continue
            file = target.file
            try:
                atomic_write(file, text.encode())
            except OSError as error:  # the caption has been paid for
                file = target.spare_file
                atomic_write(file, text.encode())
                self.warnings.append(f"{target.file} cannot be written ({error.strerror}), so it is at {file}.")
            written[str(file)] = text
        return written

    def _add_targets(self, dataset: ScannedDataset, own_folder: Path, *, may_be_beside: bool) -> None:
        """Add the dataset's items that need a caption, and note the folder for their files."""
        root = Path(dataset.settings.folder_path)
        parents = {item: item.path.parent for item in dataset.items}
        video = self._video_of(dataset)
        if video:  # The scan has read a copy of it.
            root = video.parent
            parents = dict.fromkeys(parents, root)
        is_fetched = root.is_relative_to(self._scratch)
        is_writable = all(os.access(parent, os.W_OK) for parent in set(parents.values()))
        is_beside = may_be_beside and not is_fetched and is_writable
        for item, name in caption_file_names(dataset).items():
            spare_file = path_below(own_folder, name)
            file = parents[item] / disk_name(posixpath.basename(name)) if is_beside else spare_file
            if not self._overwrite and (item.caption or _has_text(file)):
                self._kept_files.add(file)
            elif file not in self._targets:
                wording = wording_of(self.job.process, dataset, item, self.job.params.caption_for)
                self._targets[file] = _Target(item, wording, f"{len(self._targets):06}.jpg", file, spare_file)
        folder = root if is_beside else own_folder
        if folder in self.folders:
            return
        self.folders.append(folder)
        if not is_beside:
            cause = "is an archive or a link" if is_fetched else "cannot be written to"
            where = f"The dataset {cause}, so its captions go to" if may_be_beside else "The captions go to"
            self.warnings.append(f"{where} {own_folder}. To train on them, put them beside the images, in a folder.")

    def _video_of(self, dataset: ScannedDataset) -> Path | None:
        """Return the user's own file, if the dataset is given as one video on this computer."""
        source = self.job.block["datasets"][dataset.source]["folder_path"]
        first = dataset.items[0]
        is_the_video = not is_link(source) and plain_name(Path(source).name) == (first.video or first.name)
        return absolute_path(source) if is_the_video and absolute_path(source).is_file() else None

    def _default_folder(self, source: str) -> Path:
        """Name a folder that is this source's alone. Any part of a link may be its signature, so none is shown."""
        stem = "dataset" if is_link(source) else Path(source).stem
        return absolute_path("output") / "captions" / f"{stem}-{digest([source, self.job.params.dataset_files])[:6]}"


def _has_text(file: Path) -> bool:
    return file.is_file() and bool(file.read_bytes().strip(_BLANK_BYTES))


def _small_copy(target: _Target) -> tuple[str, bytes]:
    picture = picture_to_caption(target.item.path, captioned_frame(target.item)).convert("RGB")
    picture.info = {}  # Pillow would write a comment again
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=_JPEG_QUALITY)
    return target.sent_name, content.getvalue()
