"""The LoRA files of one task. Each is read once, and is held in RAM only until its last picture."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import safetensors

from lorapod.core.errors import JobError
from lorapod.formats.generation import PictureTask
from lorapod.formats.lora_check import check_lora
from lorapod.formats.model_file import transformer_config
from lorapod.formats.peft_config import header_with_config
from lorapod.models import Expert
from lorapod.process import liveness
from lorapod_trainer.families import Family
from lorapod_trainer.model.adapters.branches import with_branches
from lorapod_trainer.model.adapters.lora_reader import Matrices, read_adapter_file
from lorapod_trainer.model.diffusion_model import DiffusionModel
from lorapod_trainer.runtime.reporter import Reporter, one_line

_File = tuple[Expert, Path]
Stack = tuple[tuple[_File, float], ...]  # each file with its strength


class TaskLoras:
    def __init__(self, family: Family, pictures: Sequence[PictureTask], reporter: Reporter) -> None:
        self._family = family
        self._reporter = reporter
        self._layers: dict[_File, dict[str, Matrices]] = {}
        self._warnings: set[str] = set()
        experts = {expert.component: expert for expert in family.model.experts}
        by_files: dict[tuple[_File, ...], dict[Stack, list[int]]] = collections.defaultdict(dict)
        for index, picture in enumerate(pictures):
            stack = tuple(
                ((experts[component], path), picture.strength_of(lora))
                for lora in picture.loras
                for component, path in lora.files.items()
            )
            by_files[tuple(file for file, _ in stack)].setdefault(stack, []).append(index)
        # The indexes of each stack's pictures. Stacks of the same files follow each other.
        self.stacks = {stack: indexes for stacks in by_files.values() for stack, indexes in stacks.items()}
        self._uses_left = collections.Counter(file for stack in self.stacks for file, _ in stack)

    def check_headers(self) -> None:
        """Raise if a file is missing or is no LoRA for this model, before any time is spent on the others."""
        model = self._family.model
        for expert, path in self._uses_left:
            config = transformer_config(model, self._family.paths[expert.component])
            with _naming_bad_lora(path):
                check_lora(path.name, header_with_config(path), model, expert, config)

    def apply(self, model: DiffusionModel, stack: Stack, until: contextlib.ExitStack) -> None:
        """Put a stack on the model, until `until` closes. Call this once for each of `stacks`."""
        for file, strength in stack:
            expert, _ = file
            if file not in self._layers:
                self._layers[file] = self._read(model, file)
            if strength:
                transformer = model.transformers[expert]
                until.enter_context(with_branches(transformer, self._layers[file], self._family.dtype, strength))
            self._uses_left[file] -= 1
            if not self._uses_left[file]:
                del self._layers[file]
            liveness.report_work()

    def _read(self, model: DiffusionModel, file: _File) -> dict[str, Matrices]:
        expert, path = file
        with _naming_bad_lora(path):
            read = read_adapter_file(path, self._family.model, expert, model.transformers[expert])
        self._reporter.warn_all(warning for warning in read.warnings if warning not in self._warnings)
        self._warnings.update(read.warnings)
        return read.layers


@contextlib.contextmanager
def _naming_bad_lora(path: Path) -> Iterator[None]:
    """Report a file that cannot be used as a mistake in the request, after which the loaded model is still good."""
    try:
        yield
    except JobError as error:
        raise JobError("invalid_request", str(error)) from None
    except (safetensors.SafetensorError, OSError) as error:
        message = f"The LoRA {path.name} cannot be read ({one_line(error, 200)}). Give another file."
        raise JobError("invalid_request", message) from None
