"""A checked dataset as the plain folders that ostris/ai-toolkit reads.

It knows few formats and caption namings, and writes its caches into the folders that it is given, which
must not be the user's.
"""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from lorapod.config.presets import Block
from lorapod.core.threads import THREADS
from lorapod.data import images, video
from lorapod.data.items import Item, ScannedDataset

_OUR_KEYS = ("skip_bad_files", "alpha_mask", "control_path", "mask_path")


def export_dataset(dataset: ScannedDataset, written: Block, folder: Path) -> list[Block]:
    """The job file's entries for it: one for each kind of item that needs settings of its own."""

    def kind(item: Item) -> tuple[int, bool, int]:
        return item.repeats, bool(item.frames), len(item.controls)

    entries = []
    for number, ((repeats, clips, controls), group) in enumerate(
        itertools.groupby(sorted(dataset.items, key=kind), kind)
    ):
        root, items = folder / str(number), list(group)
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(_write, items, (f"{n:06d}" for n in itertools.count()), itertools.repeat(root)))
        entry = {key: value for key, value in written.items() if key not in _OUR_KEYS}
        entry |= {"folder_path": str(root / "target"), "caption_ext": "txt"}
        entry |= {"num_repeats": repeats * dataset.settings.num_repeats} | ({} if clips else {"num_frames": 1})
        if controls:
            folders = [str(root / f"control_{slot}") for slot in range(controls)]
            entry["control_path"] = folders if controls > 1 else folders[0]
        if any(item.mask for item in items):
            entry["mask_path"] = str(root / "mask")
        entries.append(entry)
    return entries


def _write(item: Item, stem: str, root: Path) -> None:
    (root / "target").mkdir(parents=True, exist_ok=True)
    (root / "target" / f"{stem}.txt").write_text(item.caption, encoding="utf-8", errors="replace")
    if item.frames:
        suffix = item.path.suffix.lower()
        shutil.copyfile(
            item.path, root / "target" / f"{stem}{suffix if suffix in video.SUFFIXES - {'.3gp'} else '.mp4'}"
        )
    else:
        save_plain(images.read_image(item.path), root / "target", stem)
    for slot, control in enumerate(item.controls):
        save_plain(images.read_control(control.path), root / f"control_{slot}", stem)
    if item.mask:
        save_plain(
            images.read_mask(item.mask, from_alpha=item.mask == item.path).resize(item.size), root / "mask", stem
        )


def save_plain(image: Image.Image, folder: Path, stem: str) -> Path:
    folder.mkdir(exist_ok=True)
    image.info.clear()  # it is upright and in sRGB now
    image.save(folder / f"{stem}.png", compress_level=1)
    return folder / f"{stem}.png"
