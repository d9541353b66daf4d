"""The files that a trainer leaves in `<training_folder>/<name>/`, named as the job format names them."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from lorapod.errors import JobError, is_disk_full
from lorapod.files import make_writable_folder
from lorapod.jobfile.schema import Process
from lorapod.lorafile import step_of
from lorapod.models import Expert
from lorapod.settings import absolute

_SAMPLE = re.compile(r"\d+__(\d{9})_(\d+)\.\w+")


def is_preview(path: Path) -> bool:
    return path.parent.name == "samples" and _SAMPLE.fullmatch(path.name) is not None


@dataclass(frozen=True)
class Outputs:
    folder: Path
    name: str

    @classmethod
    def of(cls, name: str, process: Process) -> "Outputs":
        return cls(absolute(process.training_folder) / name, name)

    def lora(self, expert: Expert, step: int | None = None) -> Path:
        """The final file, or with `step` a periodic save."""
        parts = [self.name, None if step is None else f"{step:09d}", expert.name]
        return self.folder / f"{'_'.join(filter(None, parts))}.safetensors"

    def saves(self) -> dict[int | None, list[Path]]:
        """The LoRA files that exist, by step; None is the final save."""
        pattern = re.compile(rf"{re.escape(self.name)}(?:_(\d{{9}}))?(?:_(?:high|low)_noise)?\.safetensors")
        found: dict[int | None, list[Path]] = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            if match := pattern.fullmatch(path.name):
                found.setdefault(int(match[1]) if match[1] else None, []).append(path)
        return found

    def saved_steps(self) -> list[int]:
        return sorted(step for step in self.saves() if step is not None)

    def sample(self, milliseconds: int, step: int, index: int, suffix: str) -> Path:
        return self.folder / "samples" / f"{milliseconds}__{step:09d}_{index}.{suffix}"

    def samples(self) -> list[tuple[int, int, Path]]:
        """Each preview's step, prompt index and path."""
        matches = ((_SAMPLE.fullmatch(path.name), path) for path in self.folder.glob("samples/*"))
        return sorted((int(match[1]), int(match[2]), path) for match, path in matches if match)

    def newest_step(self) -> int:
        """The step that ostris/ai-toolkit would resume from."""
        return max([*self.saved_steps(), *map(step_of, self.saves().get(None, []))], default=0)

    def require_unfinished(self) -> None:
        if finished := self.saves().get(None):
            raise JobError(
                "conflict", f"{finished[0]} exists and would be overwritten: choose another name, or move it."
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
        """Move an unfinished run's saves and previews to where a new run will not prune them."""
        files = [path for paths in self.saves().values() for path in paths] + list(self.folder.glob("samples/"))
        if not files:
            return None
        aside = next(path for n in itertools.count(1) if not (path := self.folder / f"earlier-{n}").exists())
        aside.mkdir()
        for path in [*files, *self.folder.glob("config.yaml")]:
            path.rename(aside / path.name)
        return aside
