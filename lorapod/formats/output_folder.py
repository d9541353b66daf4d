"""The names and places of a job's files in `<training_folder>/<name>/`, as ai-toolkit's job format sets them.

A store holds the same tree, so a file's key there is its path below that folder.
"""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from lorapod.config.schema import ProcessConfig
from lorapod.core.errors import JobError, is_disk_full
from lorapod.core.files import make_writable_folder
from lorapod.core.settings import absolute_path
from lorapod.formats.checkpoint import CHECKPOINTS_TO_KEEP, Checkpoint, read_checkpoint
from lorapod.formats.events import Saved
from lorapod.formats.lora_file import step_of
from lorapod.models import Expert

_PREVIEW_NAME = re.compile(r"\d+__(?P<step>\d{9})_(?P<index>\d+)\.\w+", re.ASCII)
_CHECKPOINT_KEY = re.compile(r"resume/(?P<step>\d{9})\.checkpoint")
_MAX_PREVIEWS = 100
_T = TypeVar("_T")


def is_preview(path: Path) -> bool:
    return path.parent.name == "samples" and _PREVIEW_NAME.fullmatch(path.name) is not None


def parse_preview_key(key: str) -> tuple[int, int] | None:
    """Return the step and the prompt index in a preview's key or file name, or None for any other file."""
    match = _PREVIEW_NAME.fullmatch(key.removeprefix("samples/"))
    if match is None:
        return None
    return int(match["step"]), int(match["index"])


def first_and_last_previews(previews: list[_T]) -> list[_T]:
    """Shorten a long list of previews by dropping its middle, because people compare the first with the last."""
    if len(previews) <= _MAX_PREVIEWS:
        return previews
    half = _MAX_PREVIEWS // 2
    return previews[:half] + previews[-half:]


def checkpoints_among(keys: Iterable[str]) -> dict[int, str]:
    """Return the keys that name checkpoints, by step and oldest first."""
    matches = map(_CHECKPOINT_KEY.fullmatch, sorted(keys))
    return {int(match["step"]): match[0] for match in matches if match}


@dataclass(frozen=True)
class OutputFolder:
    """The folder that one job writes its LoRAs, checkpoints and previews to."""

    folder: Path
    name: str

    @classmethod
    def of(cls, name: str, process: ProcessConfig) -> "OutputFolder":
        return cls(absolute_path(process.training_folder) / name, name)

    @property
    def job_file(self) -> Path:
        return self.folder / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def captions(self) -> Path:
        return self.folder / "captions"

    def key(self, path: Path | str) -> str:
        """Return the key under which a store holds this file."""
        return Path(path).relative_to(self.folder).as_posix()

    def keys(self) -> list[str]:
        """Return the keys of the LoRAs and checkpoints that are on disk."""
        return [self.key(path) for pattern in ("*.safetensors", "resume/*") for path in self.folder.glob(pattern)]

    def lora(self, expert: Expert, step: int | None = None) -> Path:
        """Return the path of an expert's final LoRA, or with `step` that of a periodic save."""
        stem = self.name
        if step is not None:
            stem += f"_{step:09d}"
        if expert.name:
            stem += f"_{expert.name}"
        return self.folder / f"{stem}.safetensors"

    def newest_lora(self, expert: Expert, saved: Saved) -> Path:
        """Return the path of the LoRA that this save wrote for an expert."""
        if saved.final:
            return self.lora(expert)
        return self.lora(expert, saved.step)

    def best_lora(self, expert: Expert, saved: Saved) -> Path:
        """Return the path of an expert's LoRA of the best checkpoint. Without validation, it is the newest."""
        best_step = saved.best_steps.get(expert.name or "", saved.step)
        if best_step == saved.step:
            return self.newest_lora(expert, saved)
        return self.lora(expert, best_step)

    def saves_among(self, keys: Iterable[str]) -> dict[int | None, list[str]]:
        """Group the keys that name this job's LoRAs by step. The final save is under None."""
        pattern = re.compile(rf"{re.escape(self.name)}(?:_(?P<step>\d{{9}}))?(?:_(?:high|low)_noise)?\.safetensors")
        saves: dict[int | None, list[str]] = {}
        for key in sorted(keys):
            match = pattern.fullmatch(key)
            if match:
                step = int(match["step"]) if match["step"] else None
                saves.setdefault(step, []).append(key)
        return saves

    def saves(self) -> dict[int | None, list[Path]]:
        """Return the LoRAs on disk by step. The final save is under None."""
        return {step: [self.folder / key for key in keys] for step, keys in self.saves_among(self.keys()).items()}

    def saved_steps(self) -> list[int]:
        """Return the steps of the periodic saves on disk, oldest first."""
        return sorted(step for step in self.saves() if step is not None)

    def checkpoint(self, step: int) -> Path:
        """Return the path of a step's checkpoint. Its suffix hides it from tools that look for LoRAs."""
        return self.folder / "resume" / f"{step:09d}.checkpoint"

    def checkpoints(self) -> dict[int, Path]:
        """Return the checkpoints on disk, by step and oldest first."""
        return {step: self.folder / key for step, key in checkpoints_among(self.keys()).items()}

    def newest_checkpoint(self) -> Checkpoint | None:
        """Return the newest intact checkpoint on disk. This reads all of it."""
        for path in reversed(self.checkpoints().values()):
            checkpoint = read_checkpoint(path)
            if checkpoint:
                return checkpoint
        return None

    def has_saves(self) -> bool:
        """Tell whether a LoRA or a checkpoint is on disk."""
        return bool(self.saves() or self.checkpoints())

    def outdated_keys(self, keys: Iterable[str], saved: Saved, saves_to_keep: int) -> list[str]:
        """Return the keys that may be deleted once this save is complete. Each expert's best LoRA is always kept.

        Files of a later step are neither counted nor deleted. They may be damaged, or belong to a worker that has
        taken over the job.
        """
        keys = list(keys)
        checkpoints = [key for step, key in checkpoints_among(keys).items() if step <= saved.step]
        saves = [files for step, files in self.saves_among(keys).items() if step is not None and step <= saved.step]
        best_loras = {self.key(self.lora(Expert(name=name), step)) for name, step in saved.best_steps.items()}
        old_loras = [key for files in saves[:-saves_to_keep] for key in files if key not in best_loras]
        return checkpoints[:-CHECKPOINTS_TO_KEEP] + old_loras

    def preview(self, milliseconds: int, step: int, index: int, suffix: str) -> Path:
        """Return the path for a new preview, from the time, the step and the prompt's index."""
        return self.folder / "samples" / f"{milliseconds}__{step:09d}_{index}.{suffix}"

    def samples(self) -> list[tuple[int, int, Path]]:
        """Return the step, prompt index and path of each preview on disk, in that order."""
        previews = []
        for path in self.folder.glob("samples/*"):
            slot = parse_preview_key(path.name)
            if slot:
                previews.append((*slot, path))
        return sorted(previews)

    def newest_step(self) -> int:
        """Return the step that ostris/ai-toolkit would resume from."""
        final_steps = [step_of(path) for path in self.saves().get(None, [])]
        return max(self.saved_steps() + final_steps, default=0)

    def require_unfinished(self, keys: Iterable[str], where: object) -> None:
        """Raise if `keys` include a final LoRA, which a new run would overwrite. `where` names their location."""
        final_loras = self.saves_among(keys).get(None)
        if final_loras:
            raise JobError(
                "conflict",
                f"{where}/{final_loras[0]} has no checkpoint to resume from, and would be overwritten. Choose another "
                "name, or move the file. To train that LoRA further, pass it as network.pretrained_lora_path.",
            )

    def require_writable(self) -> None:
        """Create the folder, and raise if files cannot be written to it."""
        try:
            make_writable_folder(self.folder)
        except OSError as error:
            if is_disk_full(error):
                raise
            raise JobError(
                "invalid_request",
                f"output_path {self.folder.parent} cannot be written ({error.strerror}). Choose another folder.",
            ) from None

    def archive_previous_run(self, also: Iterable[Path] = ()) -> Path | None:
        """Move an earlier run's files to a subfolder, so that a new run neither prunes them nor resumes from them.

        Those of the paths in `also` that exist are moved too. Return the subfolder, or None if nothing was moved.
        """
        paths = [lora for loras in self.saves().values() for lora in loras]
        paths += self.checkpoints().values()
        paths += self.folder.glob("samples/")
        paths += [path for path in also if path.exists()]
        if not paths:
            return None
        paths += [path for path in (self.job_file, self.metrics) if path.exists() and path not in paths]
        candidates = (self.folder / f"earlier-{number}" for number in itertools.count(1))
        subfolder = next(path for path in candidates if not path.exists())
        subfolder.mkdir()
        for path in paths:
            path.rename(subfolder / path.name)
        return subfolder
