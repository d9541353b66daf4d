"""Bringing a job's files back from its store into its output folder."""

import asyncio
from collections.abc import Callable

from lorapod.core.errors import JobError
from lorapod.core.files import sha256
from lorapod.formats.checkpoint import Checkpoint, read_checkpoint
from lorapod.formats.output_folder import OutputFolder, checkpoints_among, first_and_last_previews, preview_slot
from lorapod.formats.records import StoredPreview, StoredResult
from lorapod.run_state import fingerprint
from lorapod.worker.train.lease import JobLease

Warn = Callable[[str], None]


async def restore_checkpoint(ledger: JobLease, outputs: OutputFolder, warn: Warn, *, callers_folder: bool) -> int:
    """Leaves the newest whole checkpoint, the store's or the disk's, for the trainer. Returns its step, or 0."""
    start = await asyncio.to_thread(_newest_on_disk, outputs)
    own = ledger.own.fingerprint
    saves = outputs.saves()
    if fingerprint.differences(start.fingerprint, own) if start else (None in saves or (saves and not ledger.owner)):
        # They may be another job's. The store decides whose the name is, except in a folder that the caller chose.
        if callers_folder and ledger.owner is None:
            if start:
                fingerprint.require_same(start.fingerprint, own, outputs.folder)
            outputs.require_unfinished(outputs.keys(), outputs.folder)
        _make_way(outputs, warn if callers_folder else None)
        start = None
    for step, key in reversed(checkpoints_among(ledger.keys).items()):
        if start and start.step >= step:
            break
        path = outputs.checkpoint(step)
        await ledger.store.get({key: path})
        if (found := await asyncio.to_thread(read_checkpoint, path)) and found.step == step:
            fingerprint.require_same(found.fingerprint, own, ledger.store.location)
            return step
        warn(f"The checkpoint {path.name} is damaged, and was passed over.")
        path.unlink(missing_ok=True)
        await ledger.put({}, [key])
    if not start and ledger.finished:
        outputs.require_unfinished(ledger.keys, ledger.store.location)
    return start.step if start else 0


async def restore_loras(ledger: JobLease, outputs: OutputFolder, warn: Warn) -> int:
    """For ostris/ai-toolkit, which goes on from its newest LoRA. Its optimiser's state is a pickle, and stays put."""
    _make_way(outputs, warn)
    step, loras = (ledger.finished.steps_done, ledger.finished.loras) if ledger.finished else (0, [])
    if (save := ledger.newest_save) and save.step > step:
        step, loras = save.step, save.loras
    found = await ledger.store.get({lora.file: outputs.folder / lora.file for lora in loras})
    return step if found else 0


async def restore_previews(
    ledger: JobLease, outputs: OutputFolder, step: int
) -> tuple[dict[tuple[int, int], StoredPreview], list[str]]:
    """Those of earlier attempts up to `step`, and the keys of the others, which will be drawn again."""
    slots = {key: slot for key in sorted(await ledger.store.keys("samples")) if (slot := preview_slot(key))}
    newest = {slot: key for key, slot in slots.items() if 0 < step >= slot[0]}
    wanted = first_and_last_previews([newest[slot] for slot in sorted(newest)])
    found = await ledger.store.get({key: outputs.folder / key for key in wanted})
    digests = await asyncio.to_thread(lambda: [sha256(outputs.folder / key) for key in found])
    previews = {
        slots[key]: StoredPreview(file=key, step=slots[key][0], prompt=_prompt_of(ledger, *slots[key]), sha256=digest)
        for key, digest in zip(found, digests, strict=True)
    }
    return previews, [key for key, slot in slots.items() if newest.get(slot) != key]


async def restore_result(
    ledger: JobLease, outputs: OutputFolder, result: StoredResult, warn: Warn, *, in_place: bool
) -> bool:
    """A finished job's LoRAs and previews. False if the store no longer holds the LoRAs that the result names."""
    loras = list({lora.file: lora for lora in result.loras + result.last_loras}.values())

    def changed() -> list[str]:
        paths = ((lora, outputs.folder / lora.file) for lora in loras)
        return [lora.file for lora, path in paths if path.exists() and sha256(path) != lora.sha256]

    in_the_way = [] if in_place else await asyncio.to_thread(changed)
    if in_the_way:
        _make_way(outputs, warn)
    keys = [*(lora.file for lora in loras), *(preview.file for preview in result.samples), outputs.metrics.name]
    found = await ledger.store.get({key: outputs.folder / key for key in keys})
    result.samples = [preview for preview in result.samples if preview.file in found]
    wrong = await asyncio.to_thread(changed)
    if wrong and not checkpoints_among(ledger.keys):
        raise JobError(
            "store",
            f"{ledger.store.location}/{wrong[0]} has changed since it was trained, and there is no checkpoint to make "
            "it from again: delete it to train anew, or choose another name.",
        )
    for key in wrong:  # or the trainer would take it for its own
        aside = (outputs.folder / key).rename(outputs.folder / f"{key}.changed")
        warn(f"{key} in the store has changed since it was trained, and is made again. What it held is in {aside}.")
    return not wrong and all(lora.file in found for lora in loras)


def _newest_on_disk(outputs: OutputFolder) -> Checkpoint | None:
    return next(filter(None, map(read_checkpoint, reversed(outputs.checkpoints().values()))), None)


def _make_way(outputs: OutputFolder, warn: Warn | None) -> None:
    if (aside := outputs.set_aside()) and warn:
        warn(f"The files of an earlier run of this name are now in {aside}.")


def _prompt_of(ledger: JobLease, step: int, index: int) -> str:
    """As the attempt that trained up to that step had it: prompts may change between attempts."""
    drew = [a for a in ledger.others if a.claim and (a.from_step < step or not a.from_step)]
    prompts = (drew[-1] if drew else ledger.own).prompts
    return prompts[index] if index < len(prompts) else ""
