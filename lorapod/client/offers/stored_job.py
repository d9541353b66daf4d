"""The comparison of a remote job with the job of the same name in its store, before a worker is paid to make it.

A worker compares fingerprints. The client can work out only some of their values, so there are three outcomes. The
jobs certainly differ, they are proved to be the same, or only a worker can tell.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorapod.client.job_folders import JobHistory
from lorapod.client.job_needs import JobNeeds
from lorapod.client.job_store import JobStore
from lorapod.client.offer import Offer
from lorapod.client.offers.default_cap import add_earlier_cost
from lorapod.client.offers.draft import TrainingDraft
from lorapod.client.own_files import OwnFiles, as_result
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess
from lorapod.config.checks import has_stock_weights
from lorapod.config.from_lora import has_open_network
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.redact import map_leaves
from lorapod.core.results import with_metadata
from lorapod.core.settings import read_forced_params
from lorapod.core.urls import is_stored
from lorapod.formats.checkpoint import Fingerprint
from lorapod.formats.lora_file import pretrained_files
from lorapod.formats.output_folder import OutputFolder, checkpoints_among
from lorapod.formats.records import RESUME_FOLDER, StoredAttempt, StoredResult, StoredSave
from lorapod.run_state import fingerprint
from lorapod.run_state.finished import asks_for_no_more
from lorapod.stores.retention import require_checkpoint_kept

_DATA_KEYS = ("pixels", "captions", "pretrained_lora")
_WEIGHTS_KEYS = ("weights", "adapter")
_PROOF_KEYS = {"model", *_DATA_KEYS, *_WEIGHTS_KEYS}  # The model stands for the settings, which are known together.
_WORKERS_OWN_KEYS = ("the trainer", "other_keys")  # A request has no say in them.


def compare_with_store(services: Services, offers: Sequence[Offer]) -> None:
    """Note on the offers of one job what its store already holds. Raise if a worker would certainly refuse the job."""
    offer = offers[0]
    job_url = f"{offer.store.url}/{offer.name}"
    with contextlib.closing(services.open_store(offer.store, offer.name)) as store:
        if not offer.store.volume and store.is_empty():
            return
        attempts = store.attempts()
        result = store.result()
        keys = _keys(offer.store, store, attempts, result)
        if not (attempts or result):
            if OutputFolder(Path(), offer.name).saves_among(keys) and not checkpoints_among(keys):
                raise JobError("conflict", f"{job_url} holds the LoRAs of an unknown job. Choose another name.")
            return

        owner = _owner(offer.name, attempts, result, keys)
        job = JobNeeds.of(offer.sent, offer.worker_settings or {})
        known = _known_values(services, offer, job, store, owner, result) if owner else {}
        fingerprint.require_same(owner, known, job_url)
        is_owners = result and owner and not fingerprint.differences(result.fingerprint, owner)
        finished = result if result and is_owners and asks_for_no_more(job.process, result) else None
        is_proved = known.keys() >= _PROOF_KEYS
        is_free = finished and is_proved and _has_loras(offer, store, finished, keys)
    if owner and not finished:
        require_checkpoint_kept(keys, job_url)

    checkpoint_step = max(checkpoints_among(keys), default=0)
    for each in offers:
        add_earlier_cost(services, each)
        each.unended_job_ids = [attempt.job_id for attempt in attempts if attempt.job_id and not attempt.ended]
        if finished and is_free:
            _make_free(each, finished)
        else:
            each.warnings.append(_describe_stored(each, finished, checkpoint_step))
        if is_proved and not finished and checkpoint_step < each.steps and all(attempt.ended for attempt in attempts):
            each.resumes_from_step = checkpoint_step


def is_name_in_use(store: JobStore, access: StoreAccess, name: str) -> bool:
    """Tell whether the store has saves under the name, or a worker that may be about to make some."""
    if not access.volume and store.is_empty():
        return False
    attempts = store.attempts()
    keys = _keys(access, store, attempts, store.result())
    has_saves = checkpoints_among(keys) or OutputFolder(Path(), name).saves_among(keys)
    return bool(has_saves) or not all(attempt.ended for attempt in attempts)


def _keys(access: StoreAccess, store: JobStore, attempts: list[StoredAttempt], result: StoredResult | None) -> set[str]:
    """List the job's files. A volume's listing times out on large files, so there the records' LoRAs stand for it."""
    if not access.volume:
        return {*store.keys(""), *store.keys(RESUME_FOLDER)}
    saves: list[StoredSave | StoredResult | None] = [result, *(attempt.save for attempt in attempts)]
    return {lora.file for save in saves if save for lora in save.loras}


def _has_loras(offer: Offer, store: JobStore, finished: StoredResult, keys: set[str]) -> bool:
    """Tell whether the finished job's LoRAs are still there. If not, a worker makes them again from the checkpoint."""
    loras = finished.loras + finished.last_loras
    if offer.store.volume:
        return store.holds(loras)
    return all(lora.file in keys for lora in loras)


def _owner(name: str, attempts: list[StoredAttempt], result: StoredResult | None, keys: set[str]) -> Fingerprint:
    """Return the fingerprint of the job whose saves are under the name. It is empty if there is no such job."""
    if not (checkpoints_among(keys) or OutputFolder(Path(), name).saves_among(keys)):
        return {}
    claims = [attempt for attempt in attempts if attempt.claim]
    if claims:
        return max(claims, key=lambda attempt: attempt.rank).fingerprint
    return result.fingerprint if result and "weights" in result.fingerprint else {}


def _known_values(
    services: Services, offer: Offer, job: JobNeeds, store: JobStore, owner: Fingerprint, result: StoredResult | None
) -> Fingerprint:
    """Return those values of the offer's fingerprint that are certain."""
    # A request that asks for what the owner's request asked for gets the owner's value, even where a worker's
    # settings, which this computer may not see, decide it.
    asked = _as_asked(job)
    owners_asked = _owners_request(services, offer, store)
    repeated = {key: owner[key] for key in asked.keys() & owner.keys() if (key, asked[key]) in owners_asked.items()}
    if offer.worker_settings is None:
        return repeated if _settings(job).keys() & owner.keys() <= repeated.keys() else {}

    known = _settings(job) | _weights(job, owner, result)
    if not set(_DATA_KEYS) <= repeated.keys() and not fingerprint.differences(owner, known | repeated):
        known |= _data(services, offer, job)
    return known | repeated


def _owners_request(services: Services, offer: Offer, store: JobStore) -> dict[str, Any]:
    """Return what the job in the store asked for, if this computer started it."""
    for job_folder, record in reversed(JobHistory(services.home).named(offer.name)):
        if (record.name, record.store.url) == (offer.name, offer.store.url):
            sent = job_folder.read_requests().sent
            if sent and OwnFiles(record, store).owns_folder:
                with contextlib.suppress(JobError):  # An earlier release may have accepted what this one refuses.
                    return _as_asked(JobNeeds.of(sent, {}))
    return {}


def _as_asked(job: JobNeeds) -> dict[str, Any]:
    """Return what a request asks for, by the keys of a fingerprint. Data counts only if it is sent with the request."""
    asked: dict[str, Any] = _settings(job) | dict.fromkeys(
        _WEIGHTS_KEYS, fingerprint.weights_by_name(job.process.model)
    )
    if _sends_its_data(job):
        params = job.params
        captioning = [params.caption, params.caption_for == "style"]
        data = [params.dataset_files, captioning, [dataset.model_dump() for dataset in job.process.datasets]]
        asked |= dict.fromkeys(("pixels", "captions"), fingerprint.digest(data))
    if _sends_its_loras(job):
        asked["pretrained_lora"] = job.process.network.pretrained_lora_path
    return asked


def _sends_its_data(job: JobNeeds) -> bool:
    """Tell whether the client has packed the data. A packed file's address holds its checksum, and a link does not."""
    return job.params.dataset_files is not None or is_stored(job.process.datasets[0].folder_path)


def _sends_its_loras(job: JobNeeds) -> bool:
    return all(is_stored(source) for source in job.process.network.pretrained_lora_path if source)


def _settings(job: JobNeeds) -> Fingerprint:
    process = job.process
    if process.training_seed is None:  # The worker's SEED counts, and not this computer's.
        seed = job.worker_env.get("SEED", "")
        process = process.model_copy(
            update={"training_seed": int(seed) if seed.isdecimal() else fingerprint.DEFAULT_SEED}
        )
    values = fingerprint.of_settings(job.model, process)
    if has_open_network(job.params, process):
        values = fingerprint.without_network(values)
    return {key: value for key, value in values.items() if key not in _WORKERS_OWN_KEYS}


def _weights(job: JobNeeds, owner: Fingerprint, result: StoredResult | None) -> Fingerprint:
    """Compare the weights by their name, as a worker does that has not downloaded them."""
    name = fingerprint.weights_by_name(job.process.model)
    if result and result.fingerprint == owner and result.sources.get("weights") == name:
        return {key: owner[key] for key in _WEIGHTS_KEYS if key in owner}
    if owner.get("weights") == fingerprint.STOCK and not has_stock_weights(job.model, job.process.model):
        return {"weights": name}
    return {}


def _data(services: Services, offer: Offer, job: JobNeeds) -> Fingerprint:
    """Read the packed data as a worker will. The originals would not do, since large photos are sent smaller."""
    if not _sends_its_data(job):
        return {}
    paths: Mapping[object, str] = {f"store://{key}": os.fspath(path) for key, path in offer.files.items()}
    request = map_leaves(offer.sent, lambda leaf: paths.get(leaf, leaf))
    settings = replace(services.settings, allowed_roots=())  # The packed files are in a scratch folder.
    draft = TrainingDraft(settings, request, None, read_forced_params(job.worker_env))
    draft.read_dataset()
    assert draft.dataset is not None
    process = draft.dataset.process
    datasets = draft.dataset.datasets
    loras = pretrained_files(job.model, process).values() if _sends_its_loras(job) else []
    values = fingerprint.of_data(process, datasets, fingerprint.file_digests(datasets), loras)
    if not _sends_its_loras(job):
        del values["pretrained_lora"]
    if draft.job.will_caption:
        del values["captions"]
    return values


def _make_free(offer: Offer, finished: StoredResult) -> None:
    result = with_metadata(as_result(finished), offer.sent["params"].get("metadata"))
    offer.stored_result = result | {"replayed": True, "resumed_from_step": finished.steps_done}
    offer.quote = offer.quote | {"seconds": 0.0, "usd": 0.0, "seconds_range": None, "usd_range": None}
    offer.keys = {}
    offer.upload_bytes = 0
    offer.warnings = [
        f"{offer.name} has already finished at step {finished.steps_done:,}, so nothing is trained and no new previews "
        f"are made. Its files are downloaded at no cost. {_how_to_train_further(finished)}"
    ]


def _describe_stored(offer: Offer, finished: StoredResult | None, checkpoint_step: int) -> str:
    if finished:
        return (
            f"The store already has a finished job named {offer.name}, so nothing new will be trained. A worker is "
            "paid only to compare the two jobs, and then returns the stored files or refuses this job. "
            f"{_how_to_train_further(finished)}"
        )
    if checkpoint_step >= offer.steps:
        return (
            f"The store already has a job named {offer.name} at step {checkpoint_step:,}, so nothing new will be "
            f"trained. To train it further, raise {param_name('steps')}."
        )
    return (
        f"The store already has a job named {offer.name}. If its data and settings are the same, training resumes. "
        "Otherwise the worker will refuse the job."
    )


def _how_to_train_further(finished: StoredResult) -> str:
    fix = "set validation.patience to 0" if finished.stop_reason == "early_stop" else f"raise {param_name('steps')}"
    return f"To train it further, {fix}. For a new job, choose another {param_name('name')}."
