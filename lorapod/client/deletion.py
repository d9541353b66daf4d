"""Deleting a job from this computer and from its store. No worker is needed, so nothing is billed.

The job's records go last. So a deletion that fails can be repeated, and then finds all that is left.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lorapod.client import uploads
from lorapod.client.generation_history import tries_folder
from lorapod.client.job_folders import JobFolder, JobHistory
from lorapod.client.job_store import JobStore
from lorapod.client.local_copies import checksums_in, download_folders, erase_downloads, erase_folder
from lorapod.client.own_files import OwnFiles
from lorapod.client.picture_download import LOCAL_STORE
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess
from lorapod.client.stored_pictures import StoredPictures
from lorapod.client.submissions import Submissions
from lorapod.client.takeover import JobSearch, Site
from lorapod.core.errors import JobError
from lorapod.core.redact import map_leaves
from lorapod.core.results import Result
from lorapod.formats.generated_folder import SHARED_NAME
from lorapod.formats.submission import SUBMISSION_PREFIX, inline_key, short_digest
from lorapod.run_state import scratch
from lorapod.run_state.erasure import Erased

Stop = Callable[[JobFolder], None]  # ends a job and removes its pods, or raises


@dataclass(frozen=True, kw_only=True)
class DeletionTarget:
    """What is to be deleted.

    Attributes:
        store: The store of the job, or None if nothing is known of it.
        folders: This computer's records of the job.
        is_by_name: Whether the name's folder in the store goes even if it is not the recorded jobs'.
    """

    name: str
    store: StoreAccess | None
    folders: list[JobFolder]
    is_by_name: bool = False


def same_name_and_store(services: Services, name: str, store: StoreAccess) -> list[JobFolder]:
    """Return the records of the training jobs that share one folder in a store."""
    return [
        folder
        for folder, record in JobHistory(services.home).named(name)
        if (record.store.url, record.store.volume) == (store.url, store.volume)
    ]


def delete(services: Services, target: DeletionTarget, stop: Stop) -> Result:
    """Stop the job, and delete all of it. Return the result of the `delete` action."""
    erased = Erased()
    if target.store is None:
        erased.warnings.append(
            f"This computer has no job named {target.name}. To delete a job that was started elsewhere, give its "
            "endpoint or its store."
        )
    elif target.folders and target.folders[0].read().action == "generate":
        erased = _delete_generation(services, target.folders[0], stop)
    else:
        with contextlib.closing(services.open_store(target.store, target.name)) as store:
            erased = _delete_training(services, target, target.store, store, stop)
        if not (erased.files or erased.warnings):
            erased.warnings.append(f"{target.store.url} has no job named {target.name}.")
    return {"status": "success"} | erased.result(target.name)


def _delete_training(
    services: Services, target: DeletionTarget, access: StoreAccess, store: JobStore, stop: Stop
) -> Erased:
    erased = Erased()
    folders = target.folders
    for folder in folders:
        stop(folder)
    if not folders:
        store.require_visible()
    elif store.is_unseen_hub_repo():
        erased.warnings.append(
            f"{access.url} no longer exists, or HF_TOKEN may not see it. If it exists, set a token that may write to "
            "it, and delete the job again with that store."
        )
    is_owner = target.is_by_name or (_owns_stored_folder(folders, store) and not _has_given_up_name(folders, store))
    if is_owner:
        _record_other_clients_run(services, target.name, access, store)
        for folder in same_name_and_store(services, target.name, access):
            if folder.path not in [known.path for known in folders]:
                stop(folder)
                folders = [*folders, folder]
    for generation in _generations_with(services, target.name, folders, is_owner=is_owner):
        erased.add(_delete_generation(services, generation, stop))

    job_records = [folder.read() for folder in folders]
    erased.add(_erase_all_downloads(target.name, folders, store, is_owner=is_owner))
    if is_owner:
        dead = {job_id for record in job_records if record.where != "endpoint" for job_id in record.worker_job_ids}
        erased.add(store.erase_job(target.name, dead))
    else:
        erased.add(store.erase(_keys_among_another_jobs(folders, store)))
        erased.warnings.append(
            f"{access.url}/{target.name} belongs to another job of this name, and was left as it is. To delete that "
            "job, give its store."
        )
    if any(record.where == "local" for record in job_records):
        erased.bytes += scratch.forget_job(services.settings, target.name)
        if any(scratch.shared_encoder_cache(services.settings).glob("*")):
            erased.warnings.append(
                "The job's latents are still in this computer's cache, which another job is using. When that job has "
                f"ended, delete {scratch.shared_encoder_cache(services.settings)}."
            )
    erased.add(_erase_console_snapshots(services, folders))
    for folder in folders:
        erased.add(erase_folder(tries_folder(services.home / "console", folder.path.name)))
        erased.add(_erase_record(services, folder))
    return erased


def _owns_stored_folder(folders: list[JobFolder], store: JobStore) -> bool:
    """Tell whether the name's latest owner is one of these jobs, or nobody."""
    latest = max((each for each in store.attempts() if each.claim), key=lambda each: each.rank, default=None)
    own_files = [OwnFiles(folder.read(), store) for folder in folders]
    if latest and latest.fingerprint:
        return any(latest.id in [claim.id for claim in own.claims] for own in own_files)
    stored = None if latest else store.result()  # A user may have deleted the attempts' records.
    return not (stored and stored.loras) or any(own.result() for own in own_files)


def _has_given_up_name(folders: list[JobFolder], store: JobStore) -> bool:
    """Tell whether these jobs have saved nothing, and another has since been sent, which no worker need have seen."""
    job_records = [folder.read() for folder in folders]
    if any(OwnFiles(record, store).newest_save() for record in job_records):
        return False
    stored = Submissions(store)
    own_jobs = {short_digest(record.digest) for record in job_records if stored.has(record.submission_key)}
    latest = max(stored.newest_of_each_job(), key=lambda entry: entry[1].order, default=None)
    return latest is not None and short_digest(latest[1].digest) not in own_jobs


def _record_other_clients_run(services: Services, name: str, access: StoreAccess, store: JobStore) -> None:
    """Add the latest run that another client has sent to the history, so that it is stopped too.

    Only an endpoint that this computer has used for the name is asked. The store's records never choose one.
    """
    endpoints = {folder.read().endpoint or "" for folder in same_name_and_store(services, name, access)}
    for endpoint in endpoints & {submission.endpoint for _, submission in Submissions(store).newest_of_each_job()}:
        with contextlib.closing(JobSearch(services, Site(endpoint, access), name)) as search:
            search.find()


def _keys_among_another_jobs(folders: list[JobFolder], store: JobStore) -> list[str]:
    """Return the files of jobs whose name another job has. An unfinished one may read the same uploads."""
    orders = [run.order for folder in folders for run in folder.read().runs if run.order]
    keys = [key for order in orders for key in store.keys(order.request_key.replace("request.json", "*"))]
    keys += [key for order in orders for key in store.keys(order.recovered_folder.rstrip("/"), deep=True)]
    stored = Submissions(store)
    # The records of a job that was deleted before have gone. Those with its digest are then a later, equal job's.
    for digest in {record.digest for record in map(JobFolder.read, folders) if stored.has(record.submission_key)}:
        keys += [*store.keys(f"{SUBMISSION_PREFIX}{short_digest(digest)}-*"), *store.keys(f"{inline_key(digest)}*")]
    owners_result = store.result()
    if owners_result and owners_result.finished and not any(folder.read().is_deleted for folder in folders):
        keys += [key for folder in folders for key in uploads.keys_in(folder.read_requests().sent)]
    return keys


def _erase_all_downloads(name: str, folders: list[JobFolder], store: JobStore, *, is_owner: bool) -> Erased:
    erased = Erased()
    job_records = [folder.read() for folder in folders]
    attempts = store.attempts() if is_owner else []
    known = [*job_records, *attempts, *filter(None, [store.result() if is_owner else None])]
    checksums = checksums_in([each.model_dump() for each in known])
    paths = {path for folder in folders for path in download_folders(folder, folder.read())}
    if store.location.kind == "folder":
        paths = {path for path in paths if path.resolve() != Path(store.location.root, name).resolve()}
    for path in sorted(paths):
        erased.add(erase_downloads(path, checksums, store if is_owner else None, [each.id for each in attempts]))
    return erased


def _generations_with(services: Services, name: str, folders: list[JobFolder], *, is_owner: bool) -> list[JobFolder]:
    """Return the `generate` requests that have used the job's LoRA."""
    ids = {folder.path.name for folder in folders}
    stores = {folder.read().store.url for folder in folders}
    is_name_shared = any(folder.path.name not in ids for folder, _ in JobHistory(services.home).named(name))
    found = []
    for folder, record in JobHistory(services.home, "generate").entries():
        params = folder.read_requests().asked.get("params") or {}
        entries = [params, *(params.get("loras") or [])]
        names = [entry.get("name") if isinstance(entry, dict) else entry for entry in entries]
        may_mean_job = is_owner and (record.store.url in stores or not is_name_shared)
        if ids.intersection(names) or (may_mean_job and name in names):
            found.append(folder)
    return found


def _delete_generation(services: Services, folder: JobFolder, stop: Stop) -> Erased:
    erased = Erased()
    stop(folder)
    record = folder.read()
    with contextlib.closing(StoredPictures(services, folder, record)) as stored:
        checksums = checksums_in([record.result, stored.result()])
        for path in download_folders(folder, record):
            erased.add(erase_folder(path / LOCAL_STORE))
            erased.add(erase_downloads(path, checksums, None, []))
        erased.add(stored.store.erase(stored.keys()))
    # They have left the store's listing when the request ended, but a versioned bucket may still hold them.
    input_keys = uploads.keys_in(folder.read_requests().sent)
    if input_keys:
        with contextlib.closing(services.open_store(record.store, SHARED_NAME)) as shared:
            erased.add(shared.erase(input_keys))
    erased.add(_erase_record(services, folder))
    return erased


def _erase_console_snapshots(services: Services, folders: list[JobFolder]) -> Erased:
    """Delete the copies of the dataset that the console has made for these jobs alone."""

    root = services.home / "console" / "datasets"

    def snapshots_of(jobs: list[JobFolder]) -> set[Path]:
        values: list[object] = []
        for job in jobs:
            with contextlib.suppress(JobError):
                map_leaves(job.read_requests().asked, values.append)
        datasets = (Path(value) for value in values if isinstance(value, str))
        return {dataset.parent for dataset in datasets if dataset.parent.parent == root and dataset.parent.name != ".."}

    erased = Erased()
    snapshots = snapshots_of(folders)
    if snapshots:
        own_paths = [folder.path for folder in folders]
        others = [folder for folder, _ in JobHistory(services.home).entries() if folder.path not in own_paths]
        for snapshot in snapshots - snapshots_of(others):
            erased.add(erase_folder(snapshot))
    return erased


def _erase_record(services: Services, folder: JobFolder) -> Erased:
    history = JobHistory(services.home, folder.read().action)
    history.retire_id(folder)
    folder.forget(services.clock)
    erased = erase_folder(folder.path)
    history.forget_deleted()
    return erased
