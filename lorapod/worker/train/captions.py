"""A training job's automatic captions: writing them, finding those that it has stored, and the caller's copies."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lorapod.core.files import atomic_write
from lorapod.core.redact import Redactor
from lorapod.data.captions.auto_captions import caption_file_names, caption_prefixes
from lorapod.data.captions.caption_wording import Wording
from lorapod.data.items import Item, ScannedDataset
from lorapod.worker.captioner import caption_items
from lorapod.worker.train.install import wait_for_trainer
from lorapod.worker.train.session import Session


def stored_key(item: Item, wording: Wording, digests: Mapping[Path, str]) -> str:
    """Return the key under which a job stores the item's caption."""
    return f"{_picture_key(item, digests)}:{wording.kind}:{wording.trigger}"


def find_stored(
    stored: Mapping[str, str], wordings: Mapping[Item, Wording], digests: Mapping[Path, str]
) -> dict[Item, str]:
    """Return the captions that earlier attempts have written. An earlier release's keys have no wording."""
    found = {}
    for item, wording in wordings.items():
        for key in (_picture_key(item, digests), stored_key(item, wording, digests)):
            if key in stored:
                found[item] = stored[key]
    return found


async def write_captions(wordings: Mapping[Item, Wording], device: str, session: Session) -> dict[Item, str]:
    """Caption the items."""

    async def wait_and_resume_phase() -> None:
        await wait_for_trainer(session)
        session.progress.start_phase("captioning")

    session.progress.start_phase("captioning")
    captions: dict[Item, str] = {}
    await caption_items(wordings, device, session.context, wait_and_resume_phase, captions)
    return captions


def with_captions(datasets: list[ScannedDataset], captions: Mapping[Item, str]) -> list[ScannedDataset]:
    """Return the datasets with the automatic captions in place of the items' own."""
    captioned = []
    for dataset in datasets:
        items = [replace(item, caption=captions.get(item) or item.caption) for item in dataset.items]
        captioned.append(replace(dataset, items=items))
    return captioned


def save_captions(
    datasets: list[ScannedDataset], captions: Mapping[Item, str], folder: Path, redactor: Redactor
) -> list[Path]:
    """Write one file for each caption, with any secrets masked, and return the files.

    If `folder` is copied over the dataset, each file lies beside its picture and replaces any old caption.
    """
    files = []
    for dataset, prefix in zip(datasets, caption_prefixes(datasets), strict=True):
        for item, name in caption_file_names(dataset).items():
            if item in captions:
                path = folder / prefix / (redactor.text(name) if redactor.contains_secret(name) else name)
                atomic_write(path, redactor.text(captions[item]).encode())
                files.append(path)
    return list(dict.fromkeys(files))  # Two subsets may have the same picture.


def _picture_key(item: Item, digests: Mapping[Path, str]) -> str:
    frames = item.original_frames or (0,)  # A client's copies of one video's windows all have its digest.
    return f"{digests[item.path]}:{frames[len(frames) // 2]}"
