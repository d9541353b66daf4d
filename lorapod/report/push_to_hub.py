"""Uploading the finished LoRA, its previews and its model card to a Hub repo, for `save.push_to_hub`."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from lorapod.config.samples import previews_of
from lorapod.config.schema import SaveConfig
from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.core.validation import format_value
from lorapod.formats.output_folder import OutputFolder
from lorapod.report.model_card import CARD, may_replace, model_card
from lorapod.report.summary import TrainingSummary
from lorapod.stores.base import StoreLocation
from lorapod.stores.client import StoreClient
from lorapod.stores.url import parse_store_url


def push_location(save: SaveConfig) -> StoreLocation | None:
    """Return the repo to push to, or None if the job does not push."""
    if not save.push_to_hub:
        return None
    location = repo_location(save.hf_repo_id, private=save.hf_private)
    if location:
        return location
    raise JobError(
        "invalid_request",
        f'save.push_to_hub needs save.hf_repo_id in the form "owner/repo", not {format_value(save.hf_repo_id)}.',
    )


def repo_location(repo: str, *, private: bool) -> StoreLocation | None:
    """Return the location of a repo that is named as owner/repo, or None for any other text."""
    with contextlib.suppress(JobError):
        location = parse_store_url(f"hf://{repo}", "")
        if not location.prefix:
            return dataclasses.replace(location, private=private)
    return None


async def try_push(settings: Settings, location: StoreLocation) -> list[str]:
    """Check the repo before training, so that a wrong token costs nothing. Return any warnings."""
    async with _repo(location, settings.retry_seconds / 4) as repo:
        return await _prepare(repo)


async def push(
    settings: Settings, location: StoreLocation, outputs: OutputFolder, kept_in: str, trained: TrainingSummary
) -> list[str]:
    """Upload the LoRA, its previews and its card, and return warnings. `kept_in` is where the LoRA is if this fails."""
    if not location.private and _may_show_controls(trained):
        # The preview of an edit is a near copy of its control image, which by default is one of the dataset's.
        trained = dataclasses.replace(trained, previews=[])
    if not location.private and trained.model.starts_from_picture:
        # Such a preview begins with its start picture, which by default is a frame of the dataset.
        trained = dataclasses.replace(trained, previews=[])
    keys = [lora.file for lora in trained.loras + trained.last_loras] + [preview.file for preview in trained.gallery]
    files = {key: outputs.folder / key for key in keys}
    if not (files and all(map(Path.exists, files.values()))):  # stopped before they had been fetched from the store
        raise StoppedError
    try:
        async with _repo(location, settings.retry_seconds) as repo:
            await _prepare(repo)
            return await put_with_card(repo, files, trained)
    except JobError as error:
        message = f"The LoRA is complete and is saved in {kept_in}, but was not pushed to the Hub. {error}"
        raise JobError("store", message) from None


def _may_show_controls(trained: TrainingSummary) -> bool:
    """Return whether a preview may have been made from a control image. That is assumed if the dataset is unknown."""
    model = trained.model
    if not model.controls:
        return False
    if model.kind != "image" or trained.has_pairs is not False:
        return True
    return any(preview.controls for preview in previews_of(model, trained.process))


async def _prepare(repo: StoreClient) -> list[str]:
    """Create the repo and return any warnings. Raise if it is public, and the job asked for a private one."""
    if repo.location.private and await repo.is_public():
        raise JobError(
            "invalid_request",
            f"The repo {repo.location.root} is public, but save.hf_private is true. Make the repo private, or set "
            "save.hf_private to false to publish the LoRA and its previews.",
        )
    return await repo.prepare()


async def put_with_card(repo: StoreClient, files: Mapping[str, Path], trained: TrainingSummary) -> list[str]:
    """Upload the files with a card, or without one if that fails: the Hub refuses a whole commit for a bad card."""
    try:
        if may_replace((await repo.read([CARD])).get(CARD)):
            await repo.put({**files, CARD: model_card(trained, repo.location.root)})
            return []
        warning = f"{repo.job_url}/{CARD} was written or edited by someone else, so lorapod did not replace it."
    except Exception as error:
        warning = f"The model card could not be uploaded to {repo.job_url}. {error}"
        repo.retry_seconds = 0  # the time for retries is spent
    await repo.put(files)
    return [warning]


@contextlib.asynccontextmanager
async def _repo(location: StoreLocation, retry_seconds: float) -> AsyncIterator[StoreClient]:
    repo = StoreClient(location, "", retry_seconds)
    try:
        yield repo
    finally:
        await repo.close()
