"""The training pictures that previews are compared with."""

import random
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from lorapod.config.schema import ProcessConfig
from lorapod.config.trigger import with_trigger
from lorapod.core.threads import THREADS
from lorapod.data.items import ScannedDataset
from lorapod.data.media import images
from lorapod.formats.scores import MAX_REFERENCES
from lorapod_trainer.scoring.encoder import SIZE


def reference_paths(datasets: Sequence[ScannedDataset], prompts: Collection[str], process: ProcessConfig) -> list[Path]:
    """Choose among the pictures of the subject that are trained on. No seed changes the choice.

    Those whose caption is one of the `prompts` come first, as a preview is most likely to copy them.
    """
    candidates = [
        (item.path, with_trigger(dataset.caption_of(item), process.trigger_of(dataset.settings)) in prompts)
        for dataset in datasets
        for item in dataset.items
        if not (dataset.settings.is_reg or item.held_out)
    ]
    random.Random("references").shuffle(candidates)
    candidates.sort(key=lambda candidate: not candidate[1])
    return [path for path, _ in candidates[:MAX_REFERENCES]]


def read_pictures(paths: Sequence[Path]) -> list[Image.Image]:
    """Read pictures as training reads them, and shrink them to the encoder's size."""
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(_read_small, paths))


def _read_small(path: Path) -> Image.Image:
    with images.decoding(path, enough=SIZE):
        return images.read_image(path, enough=SIZE).resize(SIZE, Image.Resampling.BICUBIC)
