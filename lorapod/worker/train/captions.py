"""Automatic captions: which are needed, the cache of those that were written, and the copies for the caller."""

import asyncio
import collections
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lorapod.core.files import atomic_write, files_identity, sha256
from lorapod.core.settings import BUNDLED
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.walk import stem_of
from lorapod.formats.caption_task import INSTRUCTION, CaptionTask, PictureToCaption
from lorapod.process.subtask import ask_child
from lorapod.run_state import scratch
from lorapod.weights.cache_dirs import in_use
from lorapod.weights.download_task import CaptionerTask, provide_weights
from lorapod.weights.resolve import CAPTIONER
from lorapod.worker.context import Context


def lacking(datasets: list[ScannedDataset], mode: str) -> list[Item]:
    return [i for dataset in datasets for i in dataset.items if mode == "all" or (mode == "missing" and not i.caption)]


def key_of(item: Item, digests: Mapping[Path, str]) -> str:
    """Under which a job stores the item's caption."""
    return f"{digests[item.path]}:{_described_frame(item) or 0}"


async def write_captions(items: list[Item], device: str, folder: Path, context: Context) -> dict[Item, str]:
    settings = context.settings
    model = (await provide_weights(settings, CaptionerTask(source=settings.caption_model), context.stop))[CAPTIONER]
    with in_use(settings, [model]), scratch.encoder_cache(settings) as cache:
        pictures = await asyncio.to_thread(_pictures, items, model, cache)
        new = {picture.caption_file: picture for picture in pictures if not picture.caption_file.exists()}
        if new:
            order = CaptionTask(model=model, device=device, pictures=list(new.values()))
            atomic_write(folder / "captions.json", json.dumps(order.model_dump(), default=str).encode())
            async with context.vram.lend(device):
                await ask_child(
                    ["lorapod_trainer.captioner", str(folder / "captions.json")],
                    what="The captioner",
                    code="trainer",
                    stop=context.stop,
                    env={"HF_HUB_OFFLINE": "1"},
                    cwd=BUNDLED / "ai-toolkit",
                )
        for picture in pictures:
            os.utime(picture.caption_file)  # the cache gives up the longest unused first
        return {item: p.caption_file.read_text(encoding="utf-8") for item, p in zip(items, pictures, strict=True)}


def with_captions(datasets: list[ScannedDataset], written: Mapping[Item, str]) -> list[ScannedDataset]:
    return [
        replace(dataset, items=[replace(item, caption=written.get(item) or item.caption) for item in dataset.items])
        for dataset in datasets
    ]


def save_captions(datasets: list[ScannedDataset], written: Mapping[Item, str], folder: Path) -> list[Path]:
    """Named so that, copied over the dataset, each lies beside its picture, in place of any old one."""
    files = []
    for number, dataset in enumerate(datasets, 1):
        stems = collections.Counter(stem_of(item.name).casefold() for item in dataset.items)
        for item in dataset.items:
            if item in written:
                name = stem_of(item.name) if stems[stem_of(item.name).casefold()] == 1 else item.name
                own = folder / str(number) if datasets[1:] else folder
                files.append(own / (item.caption_file or f"{name}.txt"))
                atomic_write(files[-1], written[item].encode())
    return files


def _described_frame(item: Item) -> int | None:
    return item.frames[len(item.frames) // 2] if item.frames else None


def _pictures(items: list[Item], model: Path, cache: Path) -> list[PictureToCaption]:
    writer, pictures = [INSTRUCTION, files_identity([model])], []
    for item in items:
        frame = _described_frame(item)
        key = hashlib.sha256(json.dumps([writer, sha256(item.path), frame]).encode()).hexdigest()
        pictures.append(PictureToCaption(path=item.path, frame=frame, caption_file=cache / f"{key}.txt"))
    return pictures
