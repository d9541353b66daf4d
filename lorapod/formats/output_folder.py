"""A job's files in `<training_folder>/<name>/`, named as the job format names them.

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
from lorapod.core.settings import absolute
from lorapod.formats.checkpoint import KEPT
from lorapod.formats.events import Saved
from lorapod.formats.lora_file import step_of
from lorapod.models import Expert

_SAMPLE = re.compile(r"\d+__(\d{9})_(\d+)\.\w+", re.ASCII)
_CHECKPOINT = re.compile(r"resume/(\d{9})\.checkpoint")
MOST_PREVIEWS = 100
_T = TypeVar("_T")


def is_preview(path: Path) -> bool:
    return path.parent.name == "samples" and _SAMPLE.fullmatch(path.name) is not None


def preview_slot(key: str) -> tuple[int, int] | None:
    """A preview's step and its prompt's index."""
    match = _SAMPLE.fullmatch(key.removeprefix("samples/"))
    return (int(match[1]), int(match[2])) if match else None


def first_and_last_previews(previews: list[_T]) -> list[_T]:
    """Over the cap, the middle goes: the before and the after are what people compare."""
    half = MOST_PREVIEWS // 2
    return previews if len(previews) <= MOST_PREVIEWS else previews[:half] + previews[-half:]


def checkpoints_among(keys: Iterable[str]) -> dict[int, str]:
    """By step, oldest first."""
    return {int(match[1]): match[0] for match in map(_CHECKPOINT.fullmatch, sorted(keys)) if match}


@dataclass(frozen=True)
class OutputFolder:
    folder: Path
    name: str

    @classmethod
    def of(cls, name: str, process: ProcessConfig) -> "OutputFolder":
        return cls(absolute(process.training_folder) / name, name)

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
        return str(Path(path).relative_to(self.folder))

    def keys(self) -> list[str]:
        """Of the LoRAs and checkpoints that exist."""
        return [self.key(path) for pattern in ("*.safetensors", "resume/*") for path in self.folder.glob(pattern)]

    def lora(self, expert: Expert, step: int | None = None) -> Path:
        """The final file, or with `step` a periodic save."""
        parts = [self.name, None if step is None else f"{step:09d}", expert.name]
        return self.folder / f"{'_'.join(filter(None, parts))}.safetensors"

    def newest(self, expert: Expert, saved: Saved) -> Path:
        return self.lora(expert, None if saved.final else saved.step)

    def pick(self, expert: Expert, saved: Saved) -> Path:
        """The file with the lowest held-out loss, or without validation the newest."""
        step = saved.picks.get(expert.name or "", saved.step)
        return self.newest(expert, saved) if step == saved.step else self.lora(expert, step)

    def saves_among(self, keys: Iterable[str]) -> dict[int | None, list[str]]:
        """The LoRA files by step; None is the final save."""
        pattern = re.compile(rf"{re.escape(self.name)}(?:_(\d{{9}}))?(?:_(?:high|low)_noise)?\.safetensors")
        found: dict[int | None, list[str]] = {}
        for match in filter(None, map(pattern.fullmatch, sorted(keys))):
            found.setdefault(int(match[1]) if match[1] else None, []).append(match[0])
        return found

    def saves(self) -> dict[int | None, list[Path]]:
        return {step: [self.folder / key for key in keys] for step, keys in self.saves_among(self.keys()).items()}

    def saved_steps(self) -> list[int]:
        return sorted(step for step in self.saves() if step is not None)

    def checkpoint(self, step: int) -> Path:
        """Its suffix keeps it out of the lists of tools that look for LoRAs."""
        return self.folder / "resume" / f"{step:09d}.checkpoint"

    def checkpoints(self) -> dict[int, Path]:
        return {step: self.folder / key for step, key in checkpoints_among(self.keys()).items()}

    def outdated(self, keys: Iterable[str], saved: Saved, saves_to_keep: int) -> list[str]:
        """What may go once this save is whole. Nothing of a later step counts: it may be damaged, or
        belong to a worker that has taken over."""
        keys, step = list(keys), saved.step
        checkpoints = [key for old, key in checkpoints_among(keys).items() if old <= step]
        saves = [files for old, files in self.saves_among(keys).items() if old is not None and old <= step]
        picks = {self.key(self.lora(Expert(name=expert), at)) for expert, at in saved.picks.items()}
        return [*checkpoints[:-KEPT], *(key for key in itertools.chain(*saves[:-saves_to_keep]) if key not in picks)]

    def sample(self, milliseconds: int, step: int, index: int, suffix: str) -> Path:
        return self.folder / "samples" / f"{milliseconds}__{step:09d}_{index}.{suffix}"

    def samples(self) -> list[tuple[int, int, Path]]:
        """Each preview's step, prompt index and path."""
        matches = ((_SAMPLE.fullmatch(path.name), path) for path in self.folder.glob("samples/*"))
        return sorted((int(match[1]), int(match[2]), path) for match, path in matches if match)

    def newest_step(self) -> int:
        """The step that ostris/ai-toolkit would resume from."""
        return max([*self.saved_steps(), *map(step_of, self.saves().get(None, []))], default=0)

    def require_unfinished(self, keys: Iterable[str], where: object) -> None:
        if finished := self.saves_among(keys).get(None):
            raise JobError(
                "conflict",
                f"{where}/{finished[0]} has no checkpoint to go on from, and would be overwritten: choose another "
                "name, or move it. To train it further, pass it as network.pretrained_lora_path.",
            )

    def require_writable(self) -> None:
        try:
            make_writable_folder(self.folder)
        except OSError as error:
            if is_disk_full(error):
                raise
            raise JobError(
                "invalid_request",
                f"output_path {self.folder.parent} cannot be written ({error.strerror}): choose another.",
            ) from None

    def set_aside(self) -> Path | None:
        """Move a run's saves and previews to where a new run will neither prune them nor go on from them."""
        files = [*itertools.chain(*self.saves().values()), *self.checkpoints().values(), *self.folder.glob("samples/")]
        if not files:
            return None
        aside = next(path for n in itertools.count(1) if not (path := self.folder / f"earlier-{n}").exists())
        aside.mkdir()
        for path in [*files, *filter(Path.exists, (self.job_file, self.metrics))]:
            path.rename(aside / path.name)
        return aside
