"""`save.push_to_hub`: the finished LoRA and its last previews, at the top of a Hub repo."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator

from lorapod.errors import JobError
from lorapod.fields import shown
from lorapod.jobfile.schema import Save
from lorapod.outputs import Outputs
from lorapod.process.waiting import StoppedError
from lorapod.settings import Settings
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


async def push(settings: Settings, place: Place, outputs: Outputs, kept_in: str) -> None:
    loras, samples = outputs.saves().get(None), outputs.samples()
    if not loras:  # stopped before it had been fetched from the store
        raise StoppedError
    previews = [path for step, _, path in samples if step == samples[-1][0]]
    try:
        async with _repo(place, settings.retry_seconds) as repo:
            await repo.prepare()
            await repo.put({outputs.key(path): path for path in (*loras, *previews)})
    except JobError as error:
        raise JobError("store", f"The LoRA is complete, in {kept_in}, but was not pushed. {error}") from None


@contextlib.asynccontextmanager
async def _repo(place: Place, patience: float) -> AsyncIterator[Remote]:
    repo = Remote(place, "", patience)
    try:
        yield repo
    finally:
        await repo.close()
