"""The packing of a scanned dataset into zip archives, from which a worker reads exactly the same items.

No file is packed as it is. Pictures and clips lose their metadata, and captions are written as the scan read them.
"""

import base64
import functools
import hashlib
import posixpath
import re
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lorapod.client.upload.clean_clip import write_clean_clip
from lorapod.client.upload.resize import TrainingSizes, shrink_image
from lorapod.core.files import sha256
from lorapod.core.threads import THREADS, prefetched
from lorapod.data import pack_note
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.media import images
from lorapod.data.media.bookmarks import BOOKMARKS
from lorapod.data.pairs import TARGET
from lorapod.data.walk import folded, stem_of
from lorapod.models.sizes import Size, bucket_size, capped_size, control_sizes
from lorapod.preflight.validate import PreparedJob

_MAX_STEM_BYTES = 200  # This leaves room for two suffixes in a file's name.


@dataclass(frozen=True)
class _Content:
    data: bytes | Path  # A path is that of a scratch file, which is deleted once it is packed.
    originals: dict[str, str] = field(default_factory=dict)  # its entry for the archive's note, if it has one


@dataclass(frozen=True)
class _PackedFile:
    """A file in an archive. Its content is produced on demand, so that images can be resized in parallel."""

    name: str
    load: Callable[[], _Content]


def pack_dataset(job: PreparedJob, dataset: ScannedDataset, folder: Path) -> dict[str, Path]:
    """Write the dataset's archives to the folder. The same dataset always gives the same bytes.

    Returns:
        Each archive's path, by the key of the dataset's config that it replaces: `folder_path`, and `mask_path` if
        there are masks.
    """
    folder.mkdir(parents=True, exist_ok=True)
    files_by_key = {
        "folder_path": list(_item_files(job, dataset, folder)),
        "mask_path": list(_mask_files(job, dataset)),
    }
    archives = {}
    for key, files in files_by_key.items():
        if files:
            archives[key] = folder / f"{key}.zip"
            _write_zip(files, archives[key])
    return archives


def as_inline_files(archive_path: Path) -> dict[str, str]:
    """Return an archive's files in base64, as the `dataset_files` param takes them."""
    with zipfile.ZipFile(archive_path) as archive:
        return {name: base64.b64encode(archive.read(name)).decode() for name in archive.namelist()}


def _item_files(job: PreparedJob, dataset: ScannedDataset, scratch: Path) -> Iterator[_PackedFile]:
    """Yield each item's image or clip, its caption and its control images.

    An item keeps its name, which decides its order and its repeats. The suffix may no longer match the format of
    its copy, which is fine because the worker goes by the content.
    """
    model = job.model
    match_target_res = job.process.model.model_kwargs.match_target_res

    def image_sizes(size: Size) -> list[Size]:
        return [bucket_size(size, resolution, model.side_multiple) for resolution in dataset.settings.resolution]

    def control_image_sizes(item: Item, size: Size) -> list[Size]:
        count = len(item.controls)
        capped = capped_size(model, size, match_target_res, count)
        sizes = [capped] if capped else []  # it decides how much of the edges is cropped
        for target in image_sizes(item.size):
            sizes += control_sizes(model, size, target, match_target_res, count)
        return sizes

    hash_video = functools.cache(sha256)  # A long video gives many items.

    def clean_clip(item: Item) -> _Content:
        copy = scratch / uuid.uuid4().hex
        write_clean_clip(model, dataset, item, copy)
        return _Content(copy, {sha256(copy): hash_video(item.path)})

    for item, name in _archive_names(job, dataset):
        item_name = f"target/{name}" if item.controls else name
        if item.frames:
            yield _PackedFile(item_name, functools.partial(clean_clip, item))
        else:
            yield _PackedFile(item_name, functools.partial(_image_content, item.path, item.size, image_sizes))
        if item.caption:
            yield _PackedFile(f"{item_name}.txt", functools.partial(_Content, item.caption.encode()))
        for number, control in enumerate(item.controls, 1):
            training_sizes = functools.partial(control_image_sizes, item)
            load = functools.partial(_image_content, control.path, control.size, training_sizes)
            yield _PackedFile(f"control_{number}/{name}.png", load)


def _mask_files(job: PreparedJob, dataset: ScannedDataset) -> Iterator[_PackedFile]:
    """Yield the masks that are files of their own. A mask in an image's alpha channel travels with the image."""

    def shrink_mask(path: Path, item: Item) -> _Content:
        size = images.probe_picture(path, most_pixels=2**40).size  # The scan has already applied the limit on pixels.
        return _image_content(path, size, lambda _: dataset.buckets_of(item, job.model), lossless=True)

    for item, name in _archive_names(job, dataset):
        if item.mask and item.mask != item.path:
            yield _PackedFile(f"{name}.png", functools.partial(shrink_mask, item.mask, item))


def _image_content(path: Path, size: Size, training_sizes: TrainingSizes, *, lossless: bool = False) -> _Content:
    copy = shrink_image(path, size, training_sizes, lossless=lossless)
    if copy.is_shrunk:  # It trains on other pixels than its original does.
        return _Content(copy.content)
    return _Content(copy.content, {hashlib.sha256(copy.content).hexdigest(): sha256(path)})


def _archive_names(job: PreparedJob, dataset: ScannedDataset) -> Iterator[tuple[Item, str]]:
    """Yield each item with its name in the archive.

    A name is changed only if a worker could not write it, or would match it with another image's caption and mask.
    For example, `a.jpg.png` would get those of `a.jpg`.
    """
    has_target_folder = dataset.has_pairs and not dataset.settings.control_folders
    file_names = {folded(posixpath.basename(item.name)) for item in dataset.items}
    for number, item in enumerate(dataset.items):
        name = item.name
        if has_target_folder:
            name = re.sub(rf"(?i)^({TARGET.pattern})/", "", name)
        # Backslashes are written as character references.
        name = name.replace("\\", "&#92;")

        folder, file_name = posixpath.split(name)
        stem = stem_of(file_name)
        is_too_long = len(stem.encode()) > _MAX_STEM_BYTES
        is_ambiguous = stem != file_name and folded(stem) in file_names
        if is_too_long or is_ambiguous:
            short_stem = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
            suffix = file_name[len(stem) :]
            file_name = f"{short_stem}~{number:06}{suffix}"
        yield item, posixpath.join(folder, file_name)


def _write_zip(files: list[_PackedFile], path: Path) -> None:
    def load(file: _PackedFile) -> tuple[str, _Content]:
        return file.name, file.load()

    originals: dict[str, str] = {}
    with BOOKMARKS.kept(), zipfile.ZipFile(path, "w") as archive:
        for name, content in prefetched(load, files, ahead=THREADS, threads=THREADS):
            info = zipfile.ZipInfo(name)  # Its date is fixed, which keeps the archive reproducible.
            originals |= content.originals
            if isinstance(content.data, bytes):
                archive.writestr(info, content.data)
            else:
                with content.data.open("rb") as source, archive.open(info, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)
                content.data.unlink()
        # Even an empty note is needed: a worker unwraps a folder that holds only one folder, which changes the names.
        archive.writestr(zipfile.ZipInfo(pack_note.NAME), pack_note.dump_note(originals))
