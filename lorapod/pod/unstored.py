"""The LoRAs on a pod's disk that its job did not get into the store, and their upload in the job's place.

This needs neither a GPU nor the weights, so it takes seconds, and works on a pod whose GPU has been taken.
"""

import asyncio
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from lorapod.core.errors import JobError
from lorapod.core.settings import Settings, absolute_path
from lorapod.formats.lora_file import step_of, verified_lora
from lorapod.formats.metrics import read_metrics
from lorapod.formats.output_folder import OutputFolder, checkpoints_among
from lorapod.formats.pod_order import PodOrder, RecoveredSave
from lorapod.formats.records import RESUME_FOLDER, StoredLora, StoredSave
from lorapod.formats.scores import recommended_step, scores_in
from lorapod.models import Expert
from lorapod.stores.client import StoreClient

log = logging.getLogger(__name__)
_EXPERT = re.compile(r"_(?P<expert>(?:high|low)_noise)\.safetensors$")


@dataclass(frozen=True)
class DiskSave:
    step: int
    is_final: bool
    paths: list[Path]

    def is_among(self, keys: Collection[str]) -> bool:
        return all(path.name in keys for path in self.paths)


def output_path(order: PodOrder, settings: Settings) -> Path:
    """Return the folder under which the pod's job writes."""
    if order.uses_network_volume:
        return settings.volume / "lorapod" / "pods" / order.run
    return absolute_path(order.output_path or settings.workspace / "output")


def saves_on_disk(order: PodOrder, settings: Settings, stored_step: int) -> list[DiskSave]:
    """Return the whole saves on the pod's volume, oldest first. The store's newest save is of `stored_step`."""
    if not order.keeps_disk:  # The output folder is then the user's, and may hold another job's files.
        return []
    outputs = OutputFolder(output_path(order, settings) / order.name, order.name)
    paths_by_step = outputs.saves()
    experts = max(map(len, paths_by_step.values()), default=0)
    saves = []
    for step, paths in paths_by_step.items():
        if len(paths) < experts:  # The trainer died between the files of one save.
            continue
        if step is None:  # A final LoRA that does not state its step is later than every other.
            latest_step = max([stored_step, *outputs.saved_steps()])
            saves.append(DiskSave(step_of(paths[0]) or latest_step + 1, True, paths))
        else:
            saves.append(DiskSave(step, False, paths))
    return sorted(saves, key=lambda save: (save.step, save.is_final))


async def upload_skipped_saves(saves: list[DiskSave], order: PodOrder, store: StoreClient) -> bool:
    """Upload those of the saves that the store lacks although it has a later one. Return whether there were any.

    A worker sends its last save first, and may not get to the others. It sends a checkpoint only after every LoRA that
    is to be kept, so nothing before the store's checkpoint is missing.
    """
    if not saves:
        return False
    checkpoint_step = max(checkpoints_among(await store.keys(RESUME_FOLDER)), default=0)
    stored_keys = await store.keys("")
    missing = [save for save in saves if save.step > checkpoint_step and not save.is_among(stored_keys)]
    intact = await _intact_saves(missing)
    await _upload([path for save, _ in intact for path in save.paths], order, store)
    return bool(intact)


async def upload_newer_saves(saves: list[DiskSave], order: PodOrder, store: StoreClient) -> None:
    """Upload the saves that are intact, and then the record of the newest one, with its best LoRAs."""
    intact = await _intact_saves(saves)
    if not intact:
        return
    newest, record = intact[-1]
    outputs = OutputFolder(newest.paths[0].parent, order.name)
    record.picks = await asyncio.to_thread(_best_loras, outputs, record)
    paths = [path for save, _ in intact for path in save.paths]
    await _upload(paths + [outputs.folder / lora.file for lora in record.picks], order, store)
    await store.put({order.recovered_key: RecoveredSave(save=record).dump()})
    log.info("Stored step %d in %s/%s", record.step, store.job_url, order.recovered_folder)


async def _upload(paths: list[Path], order: PodOrder, store: StoreClient) -> None:
    if paths:
        await store.put({order.recovered_folder + path.name: path for path in paths})


async def _intact_saves(saves: list[DiskSave]) -> list[tuple[DiskSave, StoredSave]]:
    """Return each save with its record, unless one of its LoRAs is damaged or has diverged."""
    intact = []
    for save in saves:
        try:
            intact.append((save, await asyncio.to_thread(_describe, save)))
        except JobError as error:
            log.warning("%s", error)
    return intact


def _describe(save: DiskSave) -> StoredSave:
    loras = []
    for path in save.paths:
        digest_and_size = verified_lora(path, must_have_learned=save.is_final)
        suffix = _EXPERT.search(path.name.removeprefix(path.parent.name))  # The job's name may end like an expert's.
        expert = suffix["expert"] if suffix else None
        loras.append(StoredLora(file=path.name, expert=expert, step=save.step, **digest_and_size))
    return StoredSave(step=save.step, final=save.is_final, loras=loras)


def _best_loras(outputs: OutputFolder, save: StoredSave) -> list[StoredLora]:
    """Return each expert's best LoRA up to this save. Without validation there are none."""
    if not outputs.metrics.exists():
        return []
    curves = read_metrics(outputs.metrics.read_bytes())
    if "validation_loss" not in curves:
        return []
    best_step = recommended_step([scores for scores in scores_in(curves) if scores.step <= save.step], save.step)
    best_loras = []
    for lora in save.loras:
        if best_step == save.step:
            best_loras.append(lora)
            continue
        path = outputs.lora(Expert(name=lora.expert), best_step)
        try:
            digest_and_size = verified_lora(path, must_have_learned=False)
        except JobError as error:
            log.warning("%s", error)
            return []
        best_loras.append(StoredLora(file=path.name, expert=lora.expert, step=best_step, **digest_and_size))
    return best_loras
