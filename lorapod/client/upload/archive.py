"""A checked dataset as archives that a worker reads as the very same items."""

import base64
import functools
import posixpath
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from lorapod.client.upload.resize import shrunk
from lorapod.core.threads import THREADS, prefetched
from lorapod.data import images
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.pairs import TARGET
from lorapod.data.walk import folded, stem_of
from lorapod.models.sizes import Size, bucket_size, control_sizes
from lorapod.preflight.validate import PreparedJob

_Entry = tuple[str, Callable[[], bytes | Path]]
# A folder that holds only a folder is unwrapped, which would change the pictures' names.
_TOP: _Entry = ("lorapod-pack", lambda: b"This file is not trained on.\n")
_LONGEST_STEM = 200  # in bytes, which leaves room for two suffixes in a file's name


def pack(job: PreparedJob, dataset: ScannedDataset, folder: Path) -> dict[str, Path]:
    """By the dataset's key that each stands for. The same files make the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    packs = {"folder_path": list(_pictures(job, dataset)), "mask_path": list(_masks(job, dataset))}
    return {key: _write([*entries, _TOP], folder / f"{key}.zip") for key, entries in packs.items() if entries}


def as_inline_files(archive: Path) -> dict[str, str]:
    with zipfile.ZipFile(archive) as files:
        return {name: base64.b64encode(files.read(name)).decode() for name in files.namelist()}


def _pictures(job: PreparedJob, dataset: ScannedDataset) -> Iterator[_Entry]:
    """Each keeps its name, which decides the order and the repeats; the worker goes by content, not by suffix."""
    model, matched = job.model, job.process.model.model_kwargs.match_target_res

    def buckets(size: Size) -> list[Size]:
        return [bucket_size(size, side, model.side_multiple) for side in dataset.settings.resolution]

    def control_uses(targets: list[Size], size: Size) -> list[Size]:
        return [use for target in targets for use in control_sizes(model, size, target, matched)]

    for item, name in _named(job, dataset):
        own = f"target/{name}" if model.max_controls else name
        yield own, functools.partial(shrunk, item.path, item.size, (lambda size: [size]) if item.frames else buckets)
        if item.caption:
            yield f"{own}.txt", item.caption.encode
        for number, control in enumerate(item.controls, 1):
            uses = functools.partial(control_uses, buckets(item.size))
            yield f"control_{number}/{name}.png", functools.partial(shrunk, control.path, control.size, uses)


def _masks(job: PreparedJob, dataset: ScannedDataset) -> Iterator[_Entry]:
    def mask(path: Path, item: Item) -> bytes | Path:
        size = images.look_at(path, most_pixels=2**40).size
        return shrunk(path, size, lambda _: dataset.buckets_of(item, job.model), lossless=True)

    for item, name in _named(job, dataset):
        if item.mask and item.mask != item.path:
            yield f"{name}.png", functools.partial(mask, item.mask, item)


def _named(job: PreparedJob, dataset: ScannedDataset) -> Iterator[tuple[Item, str]]:
    """A name changes only if a worker could not write it, or would give it another picture's caption and mask, as
    it would `a.jpg.png` those of `a.jpg`."""
    is_laid_out = job.model.max_controls and not dataset.settings.control_folders
    taken = {folded(posixpath.basename(item.name)) for item in dataset.items}
    for number, item in enumerate(dataset.items):
        name = re.sub(rf"(?i)^({TARGET.pattern})/", "", item.name) if is_laid_out else item.name
        folder, file = posixpath.split(name.replace("\\", "&#92;").encode(errors="xmlcharrefreplace").decode())
        stem = stem_of(file)
        if len(stem.encode()) > _LONGEST_STEM or (stem != file and folded(stem) in taken):
            file = f"{stem.encode()[:_LONGEST_STEM].decode(errors='ignore')}~{number:06}{file[len(stem) :]}"
        yield item, posixpath.join(folder, file)


def _write(entries: Iterable[_Entry], path: Path) -> Path:
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in prefetched(lambda entry: (entry[0], entry[1]()), entries, ahead=THREADS, threads=THREADS):
            if isinstance(content, bytes):
                archive.writestr(zipfile.ZipInfo(name), content)
            else:
                with content.open("rb") as source, archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as entry:
                    shutil.copyfileobj(source, entry)
    return path
