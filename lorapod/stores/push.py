"""`save.push_to_hub`: the finished LoRA, its previews and its card, at the top of a Hub repo."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from lorapod.errors import JobError
from lorapod.fields import shown
from lorapod.jobfile.schema import Save
from lorapod.outputs import Outputs
from lorapod.process.waiting import StoppedError
from lorapod.settings import Settings
from lorapod.showing.card import CARD, is_ours, model_card
from lorapod.showing.trained import Trained
from lorapod.stores.base import Place
from lorapod.stores.choice import place_of
from lorapod.stores.remote import Remote


def push_place(save: Save) -> Place | None:
    if not save.push_to_hub:
        return None
    with contextlib.suppress(JobError):
        if not (place := place_of(f"hf://{save.hf_repo_id}", "")).prefix:
            return dataclasses.replace(place, private=save.hf_private)
    raise JobError(
        "invalid_request", f'save.push_to_hub needs save.hf_repo_id, as "owner/repo", not {shown(save.hf_repo_id)}.'
    )


async def try_push(settings: Settings, place: Place) -> list[str]:
    """Before training, so that a wrong token costs nothing. Returns warnings."""
    async with _repo(place, settings.retry_seconds / 4) as repo:
        return await repo.prepare()


async def push(
    settings: Settings, place: Place, outputs: Outputs, kept_in: str, trained: Trained | None = None
) -> list[str]:
    """Without `trained`, the final save and its previews, and no card. Returns warnings."""
    if trained:
        keys = [lora.file for lora in trained.loras + trained.last_loras] + [p.file for p in trained.gallery]
        paths = [outputs.folder / key for key in keys]
    elif paths := outputs.saves().get(None, []):
        samples = outputs.samples()
        paths += [path for step, _, path in samples if step == samples[-1][0]]
    if not (paths and all(path.exists() for path in paths)):  # stopped before they had been fetched from the store
        raise StoppedError
    files = {outputs.key(path): path for path in paths}
    try:
        async with _repo(place, settings.retry_seconds) as repo:
            await repo.prepare()
            if trained:
                return await _put_with_card(repo, files, trained)
            await repo.put(files)
            return []
    except JobError as error:
        raise JobError("store", f"The LoRA is complete, in {kept_in}, but was not pushed. {error}") from None


async def _put_with_card(repo: Remote, files: Mapping[str, Path], trained: Trained) -> list[str]:
    """The Hub checks a card, and refuses the whole commit for it."""
    try:
        if is_ours((await repo.read([CARD])).get(CARD)):
            await repo.put({**files, CARD: model_card(trained, repo.place.root)})
            return []
        warning = f"{repo.location}/{CARD} is not as lorapod wrote it, and was left as it is."
    except Exception as error:
        warning, repo.patience = f"The model card is not in {repo.location}. {error}", 0
    await repo.put(files)
    return [warning]


@contextlib.asynccontextmanager
async def _repo(place: Place, patience: float) -> AsyncIterator[Remote]:
    repo = Remote(place, "", patience)
    try:
        yield repo
    finally:
        await repo.close()
