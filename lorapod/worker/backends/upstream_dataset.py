"""Exporting checked datasets as the plain folders that ostris/ai-toolkit reads.

Upstream knows few file formats and caption namings. It also writes its caches into the folders that it is given,
so those must not be the user's.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from lorapod.config.presets import RawSection
from lorapod.core.threads import THREADS
from lorapod.data.clip_copy import write_frames
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.media import images, start_picture, video

# The export takes care of these.
_REPLACED_KEYS = ("skip_bad_files", "alpha_mask", "control_path", "mask_path", "cut_videos", "max_clips_per_video")


def export_datasets(datasets: list[ScannedDataset], block: RawSection, folder: Path) -> None:
    """Export the datasets to `folder`, and change `block` to refer to the copies."""
    entries = []
    for number, (dataset, entry) in enumerate(zip(datasets, block["datasets"], strict=True)):
        entries += _export_dataset(dataset, entry, folder / str(number))
    block["datasets"] = entries
    _export_preview_controls(datasets, block["sample"]["samples"], folder)


def _export_dataset(dataset: ScannedDataset, original_entry: RawSection, folder: Path) -> list[RawSection]:
    """Export one dataset, and return its job-file entries: one for each group of items with settings of its own."""
    entries = []
    groups = itertools.groupby(sorted(dataset.items, key=_group_of), _group_of)
    for number, ((repeats, frames, control_count), group) in enumerate(groups):
        root = folder / str(number)
        items = list(group)
        _export_items(items, root, dataset.settings.fps)

        entry = {key: value for key, value in original_entry.items() if key not in _REPLACED_KEYS}
        entry["folder_path"] = str(root / "target")
        entry["caption_ext"] = "txt"
        entry["num_repeats"] = repeats * dataset.settings.num_repeats
        entry["num_frames"] = frames
        if control_count:
            control_folders = [str(root / f"control_{slot}") for slot in range(control_count)]
            entry["control_path"] = control_folders if control_count > 1 else control_folders[0]
        if any(item.mask for item in items):
            entry["mask_path"] = str(root / "mask")
        entries.append(entry)
    return entries


def _group_of(item: Item) -> tuple[int, int, int]:
    """Return what upstream can set only for a whole folder: the repeats, and the numbers of frames and of controls."""
    return item.repeats, len(item.frames) or 1, len(item.controls)


def _export_items(items: list[Item], root: Path, fps: float) -> None:
    stems = [f"{number:06d}" for number in range(len(items))]
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(_export_item, items, stems, itertools.repeat(root), itertools.repeat(fps)))


def _export_item(item: Item, stem: str, root: Path, fps: float) -> None:
    target = root / "target"
    target.mkdir(parents=True, exist_ok=True)
    (target / f"{stem}.txt").write_text(item.caption or item.folder_caption, encoding="utf-8")
    if len(item.frames) > 1:  # Upstream takes every frame of a clip that has exactly `num_frames`.
        write_frames(item, fps, item.size, target / f"{stem}.mp4")
    elif item.frames:
        with video.decoding(item.path):
            (frame,) = video.read_frames(item.path, item.frames)
            _save_png(frame, target, stem)
    else:
        with images.decoding(item.path):
            _save_png(images.read_image(item.path), target, stem)
    for slot, control in enumerate(item.controls):
        with images.decoding(control.path):
            _save_png(images.read_control(control.path), root / f"control_{slot}", stem)
    if item.mask:
        with images.decoding(item.mask):
            mask = images.read_mask(item.mask, from_alpha=item.mask == item.path)
            _save_png(mask.resize(item.size), root / "mask", stem)


def _export_preview_controls(datasets: list[ScannedDataset], samples: list[RawSection], folder: Path) -> None:
    """Export the control images that previews borrow from a dataset, and change `samples` to refer to the copies."""
    items = [item for dataset in datasets for item in dataset.items]
    dataset_controls = {str(control.path) for item in items for control in item.controls}
    for number, sample in enumerate(samples):
        for key, value in list(sample.items()):
            if key.startswith("ctrl_img") and value in dataset_controls:
                image = images.read_control(Path(value))
                sample[key] = str(_save_png(image, folder, f"preview-{number}-{key}"))
            elif key.startswith("ctrl_img") and value and start_picture.is_clip(Path(value)):
                image = start_picture.read_first_frame(Path(value))
                sample[key] = str(_save_png(image, folder, f"preview-{number}-{key}"))


def _save_png(image: Image.Image, folder: Path, stem: str) -> Path:
    folder.mkdir(exist_ok=True)
    path = folder / f"{stem}.png"
    image.info.clear()  # reading has made the image upright and sRGB, so its metadata no longer applies
    image.save(path, compress_level=1)
    return path
