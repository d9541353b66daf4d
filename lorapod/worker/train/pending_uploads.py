"""A save that waits for its upload, safe from the trainer's pruning."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from lorapod.formats import events
from lorapod.formats.lora_file import verified_lora
from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.records import StoredLora, StoredSave
from lorapod.models import Expert

_FOLDER = ".sending"


class PendingUpload:
    """Holds its files by hard links, which cost no space while the originals last, and no time."""

    def __init__(self, outputs: OutputFolder, saved: events.Saved, experts: list[Expert], *, checkpoint: bool) -> None:
        self.saved, self._outputs = saved, outputs
        self._newest = {outputs.key(outputs.newest(expert, saved)): expert for expert in experts}
        self._picks = {outputs.key(outputs.pick(expert, saved)): expert for expert in experts if saved.picks}
        self._folder: Path | None = None
        self.loras = {key: outputs.folder / key for key in self._newest | self._picks}
        path = outputs.checkpoint(saved.step)
        self.checkpoint = {outputs.key(path): path} if checkpoint else {}

    def hold(self) -> None:
        with contextlib.suppress(OSError):  # where links cannot be made, the originals are sent
            (self._outputs.folder / _FOLDER).mkdir(exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(dir=self._outputs.folder / _FOLDER))
            self.loras, self.checkpoint = _linked(self.loras, self._folder), _linked(self.checkpoint, self._folder)

    def verified(self) -> StoredSave:
        """Raises unless each LoRA is sound. One that was stopped early may not have reached every expert."""
        saved = self.saved
        loras = {
            key: StoredLora(
                file=key,
                expert=expert.name,
                step=saved.step if key in self._newest else saved.picks[expert.name or ""],
                **verified_lora(self._outputs.folder / key, must_have_learned=saved.final, copy=self.loras[key]),
            )
            for key, expert in (self._newest | self._picks).items()
        }
        return StoredSave(
            **saved.model_dump(include={"step", "final", "first_loss", "last_loss", "best_validation"}),
            loras=[loras[key] for key in self._newest],
            picks=[loras[key] for key in self._picks],
        )

    def release(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def release_all(outputs: OutputFolder) -> None:
    shutil.rmtree(outputs.folder / _FOLDER, ignore_errors=True)


def _linked(files: Mapping[str, Path], folder: Path) -> dict[str, Path]:
    for path in files.values():
        os.link(path, folder / path.name)
    return {key: folder / path.name for key, path in files.items()}
