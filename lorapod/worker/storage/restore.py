"""Bringing a job's files back from its store into its output folder."""

import asyncio
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from lorapod.core.errors import JobError
from lorapod.core.files import atomic_path, sha256
from lorapod.formats.checkpoint import read_checkpoint
from lorapod.formats.lora_file import step_of
from lorapod.formats.output_folder import OutputFolder, checkpoints_among, first_and_last_previews, parse_preview_key
from lorapod.formats.records import LOG_KEY, StoredLora, StoredPreview, StoredResult
from lorapod.run_state import fingerprint
from lorapod.worker.storage.lease import JobLease

PreviewSlot = tuple[int, int]  # a preview's step, and the index of its prompt


@dataclass(frozen=True, kw_only=True)
class RestoredPreviews:
    kept: Mapping[PreviewSlot, StoredPreview]
    stale_keys: Sequence[str]  # to delete from the store, as the trainer generates these previews again


class Restorer:
    """The downloads by which an attempt resumes a job, or returns a finished one.

    The job must have taken its output folder first: see `FolderGuard`.
    """

    def __init__(
        self,
        lease: JobLease,
        outputs: OutputFolder,
        warn: Callable[[str], None],
        *,
        in_place: bool,
        caller_chose_folder: bool,
    ) -> None:
        self._lease = lease
        self._outputs = outputs
        self._warn = warn
        self._in_place = in_place
        self._caller_chose_folder = caller_chose_folder

    async def restore_checkpoint(self) -> int:
        """Leave the newest intact checkpoint, from the store or the disk, for the trainer. Return its step, or 0."""
        lease = self._lease
        if self._in_place:  # the files are there already, and the trainer checks them itself
            return lease.checkpoint_step
        outputs = self._outputs
        local = await asyncio.to_thread(outputs.newest_checkpoint)
        if local and lease.differs_from(local.fingerprint):  # a trainer that was started by hand has used the folder
            if self._caller_chose_folder:
                fingerprint.require_same(local.fingerprint, lease.attempt.fingerprint, outputs.folder)
            outputs.archive_previous_run()
            local = None
        for step, key in reversed(checkpoints_among(lease.keys).items()):
            if local and local.step >= step:
                break
            if await self._download_checkpoint(step, key):
                return step
        if local:
            return local.step
        if lease.finished_result:
            self._outputs.require_unfinished(lease.keys, lease.store.job_url)
        if self._caller_chose_folder:
            outputs.require_unfinished(outputs.keys(), outputs.folder)
        elif outputs.saves():
            outputs.archive_previous_run()
        return 0

    async def restore_loras(self) -> int:
        """Download the newest LoRAs, for a trainer that resumes from those. Return their step, or 0."""
        step = self._outputs.newest_step() if self._in_place else await self._download_newest_loras()
        if self._lease.guarded:
            await asyncio.to_thread(self._keep_final_loras, step)
        return step

    async def restore_previews(self, resume_step: int) -> RestoredPreviews:
        """Download the previews that earlier attempts generated up to the step that the job resumes from.

        The store's other previews are disowned in this attempt's record, since not every store deletes them.
        """
        lease = self._lease
        disowned = {key for other in lease.all_other_attempts for key in other.disowned_previews}
        slots: dict[str, PreviewSlot] = {}
        newest_keys: dict[PreviewSlot, str] = {}
        # A key starts with a time. Previews that share a slot and are not disowned come from one worker's clock.
        for key in sorted(await lease.store.keys("samples")):
            slot = parse_preview_key(key)
            if slot is None:
                continue
            slots[key] = slot
            if resume_step > 0 and slot[0] <= resume_step and key not in disowned:
                newest_keys[slot] = key
        stale_keys = [key for key, slot in slots.items() if newest_keys.get(slot) != key]
        lease.attempt.disowned_previews = [key for key in stale_keys if key not in disowned]
        if lease.attempt.disowned_previews:
            await lease.write()

        wanted = first_and_last_previews([newest_keys[slot] for slot in sorted(newest_keys)])
        downloaded = await self._download(wanted)
        digests = await asyncio.to_thread(lambda: {key: sha256(self._outputs.folder / key) for key in downloaded})
        kept = {}
        for key, digest in digests.items():
            step, index = slots[key]
            kept[step, index] = StoredPreview(file=key, step=step, prompt=self._prompt_of(step, index), sha256=digest)

        if self._in_place:  # the trainer deletes the stale ones itself
            return RestoredPreviews(kept=kept, stale_keys=[])
        return RestoredPreviews(kept=kept, stale_keys=stale_keys)

    async def delete_other_jobs_files(self) -> None:
        """Delete the captions, job file and log of a different job that gave up this name before its first save."""
        lease = self._lease
        if lease.guarded and lease.follows_another_job:
            captions = await lease.store.keys(self._outputs.captions.name, deep=True)
            await lease.put({}, [*captions, self._outputs.job_file.name, self._outputs.metrics.name, LOG_KEY])

    async def restore_result(self, result: StoredResult) -> bool:
        """Download a finished job's LoRAs and previews. Return whether the store still holds those LoRAs unchanged.

        Previews that the store has lost are removed from `result`.
        """
        loras = {lora.file: lora for lora in result.loras + result.last_loras}
        if not self._in_place:
            from_another_run = await asyncio.to_thread(self._changed_loras, loras)
            if from_another_run:
                self._set_aside_with_warning()
        preview_keys = [preview.file for preview in result.samples]
        downloaded = await self._download([*loras, *preview_keys, self._outputs.metrics.name])
        result.samples = [preview for preview in result.samples if preview.file in downloaded]
        changed = await asyncio.to_thread(self._changed_loras, loras)
        if changed:
            self._discard_changed_loras(changed)
            return False
        return all(key in downloaded for key in loras)

    def _keep_final_loras(self, step: int) -> None:
        """Copy an earlier run's final LoRAs to the names of a periodic save, since the trainer will overwrite them."""
        name = self._outputs.name
        for path in self._outputs.saves().get(None, []):
            if step and step_of(path) == step:
                periodic = path.with_name(f"{name}_{step:09d}{path.name.removeprefix(name)}")
                with atomic_path(periodic) as partial:
                    shutil.copyfile(path, partial)

    async def _download_newest_loras(self) -> int:
        lease = self._lease
        self._set_aside_with_warning()
        step = 0
        loras: list[StoredLora] = []
        if lease.finished_result and not lease.differs_from(lease.finished_result.fingerprint):
            step = lease.finished_result.steps_done
            loras = lease.finished_result.loras
        save = lease.newest_save
        if save and save.step > step:
            step = save.step
            loras = save.loras
        downloaded = await self._download([lora.file for lora in loras])
        return step if downloaded else 0

    async def _download(self, keys: Sequence[str]) -> list[str]:
        """Download files into the output folder, and return the keys of those that exist."""
        return await self._lease.store.get({key: self._outputs.folder / key for key in keys})

    def _set_aside_with_warning(self) -> None:
        aside = self._outputs.archive_previous_run()
        if aside:
            self._warn(f"The files of an earlier run of this name are now in {aside}.")

    async def _download_checkpoint(self, step: int, key: str) -> bool:
        """Download a checkpoint, and return whether it is intact. A damaged one is deleted, from the store too."""
        lease = self._lease
        path = self._outputs.checkpoint(step)
        await lease.store.get({key: path})
        checkpoint = await asyncio.to_thread(read_checkpoint, path)
        if checkpoint and checkpoint.step == step:
            fingerprint.require_same(checkpoint.fingerprint, lease.attempt.fingerprint, lease.store.job_url)
            return True
        self._warn(f"The checkpoint {path.name} is damaged, so it was skipped and deleted.")
        path.unlink(missing_ok=True)
        await lease.put({}, [key])
        return False

    def _changed_loras(self, loras: Mapping[str, StoredLora]) -> list[str]:
        """Return the keys of the LoRAs whose file in the output folder differs from its record."""
        changed = []
        for key, lora in loras.items():
            path = self._outputs.folder / key
            if path.exists() and sha256(path) != lora.sha256:
                changed.append(key)
        return changed

    def _discard_changed_loras(self, keys: list[str]) -> None:
        """Rename LoRAs that have changed in the store, so that the trainer writes them again from its checkpoint."""
        if not checkpoints_among(self._lease.keys):
            raise JobError(
                "store",
                f"{self._lease.store.job_url}/{keys[0]} has changed since it was trained, and there is no checkpoint "
                "to restore it from. To train the job again from its start, delete that file or choose another name.",
            )
        folder = self._outputs.folder
        for key in keys:
            aside = (folder / key).rename(folder / f"{key}.changed")
            self._warn(
                f"{key} in the store has changed since it was trained, so it is restored from the checkpoint. The "
                f"changed file is now at {aside}."
            )

    def _prompt_of(self, step: int, index: int) -> str:
        """Return a preview's prompt from the attempt that generated it, since prompts may change between attempts."""
        author = self._lease.attempt
        for other in self._lease.other_attempts:
            if other.claim and (other.from_step < step or other.from_step == 0):
                author = other
        return author.prompts[index] if index < len(author.prompts) else ""
