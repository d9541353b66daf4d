"""Running the caption model, for the items whose answers are not in this worker's cache."""

import asyncio
import hashlib
import json
import os
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from lorapod.core.files import file_signatures, sha256
from lorapod.core.settings import BUNDLED
from lorapod.data.captions.auto_captions import captioned_frame
from lorapod.data.captions.caption_wording import Wording
from lorapod.data.items import Item
from lorapod.formats.caption_task import CaptionTask, PictureToCaption
from lorapod.process.installation import trainer_python
from lorapod.process.task import run_task
from lorapod.run_state import scratch
from lorapod.weights.cache_dirs import in_use
from lorapod.weights.download_task import CaptionerTask, provide_weights
from lorapod.weights.resolve import CAPTIONER
from lorapod.worker.context import Context

_CAPTION_FUNCTION = "lorapod_trainer.captioner:write_captions"  # given by name, because its module imports torch


async def caption_items(
    wordings: Mapping[Item, Wording],
    device: str,
    context: Context,
    wait_for_trainer: Callable[[], Awaitable[None]],
    captions: dict[Item, str],
) -> None:
    """Add each item's caption to `captions`. If this fails or is stopped, those that are done have been added."""
    settings = context.settings
    weights = await provide_weights(settings, CaptionerTask(source=settings.caption_model), context.stop)
    model = weights[CAPTIONER]
    with in_use(settings, [model]), scratch.encoder_cache(settings) as cache:
        pictures = await asyncio.to_thread(_pictures_of, wordings, model, cache)
        # Identical pictures share a cache file, and are captioned once.
        uncached = {each.caption_file: each for each in pictures.values() if not each.caption_file.exists()}
        try:
            if uncached:
                await wait_for_trainer()
                await _run(CaptionTask(model=model, device=device, pictures=list(uncached.values())), context)
        finally:
            for item, picture in pictures.items():
                if picture.caption_file.exists():
                    os.utime(picture.caption_file)  # the cache evicts the least recently used files first
                    # The model can read a token off a screenshot. It is masked whole, before any words are cut.
                    answer = context.redactor.caption(picture.caption_file.read_text(encoding="utf-8"))
                    captions[item] = wordings[item].caption(answer)


async def _run(task: CaptionTask, context: Context) -> None:
    import_folders = [str(BUNDLED / "ai-toolkit"), os.environ.get("PYTHONPATH")]
    env = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(filter(None, import_folders))}
    async with context.vram.using(task.device, context.deadline.seconds_left):
        await run_task(
            _CAPTION_FUNCTION,
            task,
            what="The captioner",
            code="trainer",
            stop=context.stop,
            env=env,
            python=trainer_python(),
        )


def _pictures_of(wordings: Mapping[Item, Wording], model: Path, cache: Path) -> dict[Item, PictureToCaption]:
    """Give each item a cache file, whose name depends on the item's content, the model and what it is asked."""
    signatures = file_signatures([model])
    digests = {path: sha256(path) for path in {item.path for item in wordings}}  # a video may have many items
    pictures = {}
    for item, wording in wordings.items():
        frame = captioned_frame(item)
        identity = [signatures, wording.instruction, wording.opening, digests[item.path], frame]
        key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        pictures[item] = PictureToCaption(
            path=item.path,
            frame=frame,
            instruction=wording.instruction,
            opening=wording.opening,
            caption_file=cache / f"{key}.txt",
        )
    return pictures
