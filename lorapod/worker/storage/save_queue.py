"""The saves that wait for their upload: every LoRA that is to be kept, and only the newest checkpoint."""

import asyncio
import logging
from collections.abc import Collection, Iterable

from lorapod.core.errors import JobError
from lorapod.formats import events
from lorapod.formats.output_folder import OutputFolder
from lorapod.models import Expert
from lorapod.worker.storage.pending_uploads import PendingUpload

log = logging.getLogger(__name__)


class SaveQueue:
    """The queue of one attempt. Saves are in the order of their arrival, since a restarted trainer repeats steps."""

    def __init__(self, outputs: OutputFolder, experts: list[Expert], *, in_place: bool) -> None:
        self.saves: list[PendingUpload] = []
        self.in_flight: list[PendingUpload] = []  # those of the running upload, whose files must stay
        self.recorded: PendingUpload | None = None  # the save in the attempt's record
        self.newest_error: JobError | None = None  # why the newest save cannot be stored, if it is damaged
        self._outputs = outputs
        self._experts = experts
        self._in_place = in_place
        self._count = 0

    @property
    def has_loras(self) -> bool:
        return any(pending.loras for pending in self.saves)

    @property
    def has_checkpoint(self) -> bool:
        return any(pending.checkpoint for pending in self.saves)

    def has_final_checkpoint(self, step: int) -> bool:
        """Tell whether a final save of this step still has its checkpoint to send."""
        return any(pending.checkpoint and pending.saved.final and pending.saved.step == step for pending in self.saves)

    def add(self, saved: events.Saved, *, with_loras: bool, with_checkpoint: bool) -> None:
        self._count += 1
        pending = PendingUpload(
            self._outputs, saved, self._experts, number=self._count, with_checkpoint=with_checkpoint
        )
        if not with_loras:
            pending.drop_loras(pending.loras)
        if not self._in_place:  # there, the files are in the store already, and only wait for their checksums
            pending.hold()
        self.saves.append(pending)
        self.newest_error = None
        self.tidy()

    def add_leftovers(self, before_step: int, stored_keys: Collection[str]) -> None:
        """Queue the LoRAs that an earlier attempt wrote on this disk and never uploaded."""
        outputs = self._outputs
        known_keys = {*stored_keys, *(key for pending in self.saves for key in pending.loras)}
        unsent_keys = set(outputs.keys()) - known_keys
        leftovers = []
        for step in outputs.saved_steps():
            experts = [expert for expert in self._experts if outputs.key(outputs.lora(expert, step)) in unsent_keys]
            if experts and step < before_step:
                saved = events.Saved(step=step, final=False)
                pending = PendingUpload(outputs, saved, experts, number=0, with_checkpoint=False)
                pending.hold()
                leftovers.append(pending)
        self.saves = leftovers + self.saves

    def drop_loras(self, keys: Iterable[str]) -> None:
        """Forget LoRAs that are no longer wanted. A running upload still sends its own."""
        keys = list(keys)
        for pending in self.saves:
            if pending not in self.in_flight:
                pending.drop_loras(keys)
        self.tidy()

    async def verify(self, pending: PendingUpload) -> None:
        """Check a save's LoRAs, unless that has been done. Nothing of a damaged save is sent."""
        if pending.record:  # without hard links, the trainer may have pruned a file since then
            pending.drop_loras(key for key, path in pending.loras.items() if not path.exists())
        if pending.record or not pending.loras:
            return
        try:
            await asyncio.to_thread(pending.verify)
        except JobError as error:
            pending.drop_loras(pending.loras)
            pending.drop_checkpoint()
            if pending.number == self._count and not pending.is_leftover:
                self.newest_error = error
            else:
                log.warning("The save of step %d is not uploaded. %s", pending.saved.step, error)

    def latest_with(self, pending: PendingUpload) -> PendingUpload:
        """Return the latest save that the store will have once this one has arrived."""
        if self.recorded and self.recorded.number > pending.number:
            return self.recorded
        return pending

    def tidy(self) -> None:
        """Give up each checkpoint that has a newer one behind it, and release the saves that have nothing to send."""
        with_checkpoint = [pending for pending in self.saves if pending.checkpoint]
        for pending in with_checkpoint[:-1]:
            if pending not in self.in_flight:
                pending.drop_checkpoint()
        for pending in list(self.saves):
            if not (pending.loras or pending.checkpoint or pending in self.in_flight):
                pending.release()
                self.saves.remove(pending)
