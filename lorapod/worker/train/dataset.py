"""The stage that reads a job's dataset, and gives it the automatic captions that exist so far."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from lorapod.config.presets import RawSection
from lorapod.core.redact import Redactor
from lorapod.core.urls import is_link
from lorapod.data.captions.auto_captions import wordings_by_item
from lorapod.data.captions.caption_wording import Wording
from lorapod.data.items import Item, ScannedDataset
from lorapod.formats.checkpoint import Fingerprint
from lorapod.formats.lora_file import pretrained_files
from lorapod.preflight.dataset import fetch_and_scan, sources_of
from lorapod.preflight.starting_lora import with_local_lora, with_starting_lora
from lorapod.preflight.stored_inputs import with_stored_inputs
from lorapod.preflight.validate import CheckedJob, PreparedJob, with_datasets
from lorapod.run_state import fingerprint
from lorapod.worker.train import captions
from lorapod.worker.train.session import Session


@dataclass(frozen=True, kw_only=True)
class FetchedData:
    """A job's data on this machine, before any automatic captions."""

    checked: CheckedJob  # with local files in place of its `store://` inputs
    block: RawSection  # with local paths in place of all of its sources
    datasets: list[ScannedDataset]  # with the captions from their own files
    digests: Mapping[Path, str]  # of each picture, clip, control and mask
    wordings: Mapping[Item, Wording]  # of the items that get an automatic caption


@dataclass(frozen=True, kw_only=True)
class JobDataset:
    """A job's data with its automatic captions, and the job that trains on it."""

    job: PreparedJob
    fingerprint: Fingerprint  # the data's part; it leaves the captions out while some are still to be written
    fetched: FetchedData
    automatic_captions: Mapping[Item, str]
    items_to_caption: Mapping[Item, Wording]
    has_new_captions: bool  # this attempt wrote some, so the store lacks them


def has_remote_sources(job: CheckedJob) -> bool:
    """Tell whether reading the dataset takes a download."""
    return any(is_link(source) for source, _ in sources_of(job.block))


async def read_dataset(session: Session, job: CheckedJob) -> JobDataset:
    """Fetch and check the job's data, and apply the automatic captions that earlier attempts have stored."""
    session.progress.start_phase("dataset")
    folder = session.scratch_folder / "dataset"
    stop = session.context.stop
    job = await with_stored_inputs(job, session.lease.store, folder / "stored")
    job = await with_local_lora(job, folder / "pretrained", stop)
    resumes = session.lease.checkpoint_step > 0
    job, warnings = await with_starting_lora(session.settings, job, folder / "pretrained", stop, may_resume=resumes)
    session.progress.warn(*warnings)
    block, datasets = await fetch_and_scan(job, folder, session.settings, stop)
    digests = await asyncio.to_thread(fingerprint.file_digests, datasets)
    wordings = wordings_by_item(job.process, datasets, job.params.caption, job.params.caption_for)
    fetched = FetchedData(checked=job, block=block, datasets=datasets, digests=digests, wordings=wordings)
    stored_captions = captions.find_stored(session.lease.captions, wordings, digests)
    return await asyncio.to_thread(_assemble, session, fetched, stored_captions, has_new_captions=False)


async def with_new_captions(session: Session, dataset: JobDataset, new_captions: Mapping[Item, str]) -> JobDataset:
    """Return the dataset with the captions that this attempt has written.

    A captioner can read a token off a screenshot. It is masked here, so that the stored caption is the one trained on.
    """
    masked = {item: session.context.redactor.caption(text) for item, text in new_captions.items()}
    all_captions = {**dataset.automatic_captions, **masked}
    return await asyncio.to_thread(_assemble, session, dataset.fetched, all_captions, has_new_captions=True)


async def save_caption_files(session: Session, dataset: JobDataset) -> list[Path]:
    """Write the automatic captions into the output folder for the caller, and return their files."""
    folder = session.outputs.captions
    if dataset.automatic_captions:
        session.progress.captions_folder = folder
    return await asyncio.to_thread(
        captions.save_captions, dataset.fetched.datasets, dataset.automatic_captions, folder, session.context.redactor
    )


def _with_masked_captions(datasets: list[ScannedDataset], redactor: Redactor) -> list[ScannedDataset]:
    """Mask what a caption that is trained on may still hold: a key that is a plain word, or a stored secret."""
    masked = {item: redactor.text(item.caption) for dataset in datasets for item in dataset.items}
    return captions.with_captions(datasets, masked)


def _assemble(
    session: Session, fetched: FetchedData, automatic_captions: Mapping[Item, str], *, has_new_captions: bool
) -> JobDataset:
    with_affixes = {
        item: dataset.origin.with_affixes(automatic_captions.get(item, ""))
        for dataset in fetched.datasets
        for item in dataset.items
    }
    datasets = captions.with_captions(fetched.datasets, with_affixes)
    # Previews take their prompts from the captions, and those prompts are stored and shown in many places.
    masked = _with_masked_captions(datasets, session.context.redactor)
    job = replace(with_datasets(session.settings, fetched.checked, fetched.block, masked), datasets=datasets)
    pretrained_loras = pretrained_files(job.model, job.process).values()
    data_fingerprint = fingerprint.of_data(job.process, datasets, fetched.digests, pretrained_loras)
    if pretrained_loras and session.backend.is_builtin:  # they may have decided the adapter's kind and rank
        data_fingerprint |= fingerprint.of_settings(job.model, fetched.checked.process)
    items_to_caption = {item: wording for item, wording in fetched.wordings.items() if item not in automatic_captions}
    if items_to_caption:
        del data_fingerprint["captions"]
    return JobDataset(
        job=job,
        fingerprint=data_fingerprint,
        fetched=fetched,
        automatic_captions=automatic_captions,
        items_to_caption=items_to_caption,
        has_new_captions=has_new_captions,
    )
