"""Writing a job's items as the model will see them, for `inspect --save`."""

import collections
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image, ImageOps

from lorapod.config.schema import ProcessConfig
from lorapod.core.errors import JobError
from lorapod.core.threads import THREADS
from lorapod.data.captions.trained_captions import final_caption
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.media.bookmarks import BOOKMARKS
from lorapod.data.views import View, control_views, mask_view
from lorapod.data.walk import folded, stem_of
from lorapod.models import Model
from lorapod.models.sizes import Size

_NO_FLIP = (False, False)
_MAX_STEM_BYTES = 200  # This leaves room for the suffixes in a file's name.


def require_new_folder(folder: Path, sources: Sequence[str]) -> None:
    """Raise if writing to the folder could replace a file, or add files to one of the job's `sources`."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise JobError("invalid_request", f"{folder} exists and is not an empty folder. Save to a new folder.")
    if any(folder.resolve().is_relative_to(Path(source).resolve()) for source in sources):
        raise JobError(
            "invalid_request", f"{folder} is inside the dataset, where its files would be trained. Save it elsewhere."
        )


def export_items(model: Model, process: ProcessConfig, datasets: Sequence[ScannedDataset], folder: Path) -> None:
    """Write each item with its caption, controls and mask.

    With several datasets, each has a numbered subfolder. With several resolutions, each has a subfolder in that.
    """

    def write(dataset: ScannedDataset, item: Item, size: Size, base: Path) -> None:
        base.parent.mkdir(parents=True, exist_ok=True)
        fps = dataset.settings.fps
        Path(f"{base}.txt").write_text(final_caption(model, process, dataset, item), encoding="utf-8")
        _save(View(path=item.path, size=size, frames=item.frames).read(), base, fps)
        controls = control_views(model, process.model.model_kwargs, item.controls, size, _NO_FLIP)
        for number, control in enumerate(controls.for_vae, 1):
            _save(control.read(), Path(f"{base}.control{number}"), fps)
        mask = mask_view(item, size, _NO_FLIP)
        if mask:
            (weights,) = mask.read()
            _save([ImageOps.invert(weights) if dataset.settings.invert_mask else weights], Path(f"{base}.mask"), fps)

    tasks = []
    for number, dataset in enumerate(datasets, 1):
        dataset_folder = folder / f"dataset-{number}" if len(datasets) > 1 else folder
        resolutions = dataset.settings.resolution
        size_folders = [dataset_folder / str(side) if len(resolutions) > 1 else dataset_folder for side in resolutions]
        for item, stem in zip(dataset.items, _distinct_stems(dataset.items), strict=True):
            for size, size_folder in zip(dataset.buckets_of(item, model), size_folders, strict=True):
                tasks.append((dataset, item, size, size_folder / stem))
    try:
        with BOOKMARKS.kept(), ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lambda task: write(*task), tasks))
    except OSError as error:
        raise JobError(
            "invalid_request", f"The items cannot be written to {folder} ({error.strerror}). Save them elsewhere."
        ) from None


def _distinct_stems(items: Sequence[Item]) -> list[str]:
    """Return each item's name without its suffix. A name that is taken already gets a number."""
    stems = []
    taken = set()
    counters: dict[str, itertools.count[int]] = collections.defaultdict(lambda: itertools.count(2))
    for item in items:
        folder, slash, file_name = stem_of(item.name).rpartition("/")
        plain = folder + slash + file_name.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        stem = plain
        while folded(stem) in taken:
            stem = f"{plain} ({next(counters[folded(plain)])})"
        taken.add(folded(stem))
        stems.append(stem)
    return stems


def _save(frames: list[Image.Image], base: Path, fps: float) -> None:
    """Save a picture as PNG, or a clip as an animated PNG. Both keep every pixel, and any browser shows them."""
    first, *others = frames
    first.info.clear()  # The pixels are upright and in sRGB now, so the original's profile no longer applies.
    first.save(f"{base}.png", save_all=bool(others), append_images=others, duration=1000 / fps, compress_level=1)
