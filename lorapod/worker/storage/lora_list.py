"""The list of a job's stored LoRAs in an attempt's record. `run_state/saves.py` reads it."""

from collections.abc import Iterable

from lorapod.formats.records import SavedLora, StoredLora
from lorapod.formats.retention import Retention
from lorapod.run_state.saves import OwnRecords
from lorapod.worker.storage.lease import JobLease

_MAX_LORAS = 500  # since the record is written again with each heartbeat. Older LoRAs are still found by their names


def own_records(lease: JobLease, name: str) -> OwnRecords:
    """Return the records of the lease's job, including this attempt's."""
    attempts = [*lease.all_other_attempts, lease.attempt]
    return OwnRecords.of(name, lease.attempt.fingerprint, attempts, lease.finished_result or lease.latest_result)


def record_loras(lease: JobLease, stored: Iterable[StoredLora], retention: Retention) -> None:
    """Add LoRAs that have reached the store to the list that earlier saves and attempts have made."""
    outputs = retention.outputs
    records = own_records(lease, outputs.name)
    loras = records.loras()
    temporary_steps = records.temporary_steps
    for lora in (SavedLora(**each.model_dump()) for each in stored):
        is_new = lora.step > retention.first_step
        if not (is_new or lease.guarded):  # It was in the folder already, and any job may have left it there.
            continue
        loras.pop(lora.key, None)
        loras[lora.key] = lora
        is_final = None in outputs.saves_among([lora.file])
        if retention.is_temporary(lora.step) and not is_final:
            temporary_steps.add(lora.step)
        elif is_new or is_final:
            temporary_steps.discard(lora.step)

    keys = set(lease.keys)
    if lease.store.location.kind == "hf":  # It keeps the LoRAs that this attempt has asked it to delete.
        keys.update(lora.key for lora in lease.attempt.loras)
    kept = [lora for lora in loras.values() if lora.key in keys][-_MAX_LORAS:]
    lease.attempt.loras = kept
    lease.attempt.temporary_steps = sorted(temporary_steps & {lora.step for lora in kept})
