"""The LoRA files that a `generate` request names, by their own source or by a job's name and step."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from lorapod.config.from_lora import lora_sources
from lorapod.config.generate_params import GenerateParams, LoraEntry, SentJob
from lorapod.config.request import Params
from lorapod.config.schema import ProcessConfig
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.urls import is_link, label
from lorapod.formats.lora_check import check_lora
from lorapod.formats.peft_config import header_with_config
from lorapod.formats.records import SavedLora
from lorapod.models import Model
from lorapod.preflight.validate import absolute_source
from lorapod.run_state.trained_job import TrainedJob

_UPLOAD_PREFIX = re.compile(r"^input-[0-9a-f]{16}-")


@dataclass(frozen=True)
class ChosenFile:
    """One file, which is either at a `source` or among the saves of a `job`."""

    source: str = ""  # an absolute path or a link
    job: str = ""
    saved: SavedLora | None = None

    @property
    def id(self) -> str:
        """A text that is the same for the same file, and that no caller's source can be."""
        return f"job://{self.job}/{self.saved.key}" if self.saved else self.source


@dataclass(frozen=True, kw_only=True)
class ChosenLora:
    name: str  # it is written into pictures, so it shows no folder and no link
    strength: float
    files: dict[str, ChosenFile]  # by the expert's component
    step: int | None = None  # of a job's save


Stack = list[ChosenLora]  # the LoRAs that are used together


def choose_stacks(
    params: GenerateParams, jobs: Mapping[str, TrainedJob], model: Model, process: ProcessConfig, redactor: Redactor
) -> list[Stack]:
    """Return one stack for each of the request's steps. They are the first job's, and it must have them."""
    entries = params.entries  # read once, as each reading may make new objects
    first_job = next((entry for entry in entries if entry.name), None)

    def choose(entry: LoraEntry, step: int | None) -> ChosenLora:
        step = step if step and entry is first_job else entry.step
        if entry.name and entry.job:
            return _of_sent_job(entry, entry.name, entry.job, step, model)
        if entry.name:
            return _of_job(entry, entry.name, jobs[entry.name].saves.loras_at(step), model)
        return _of_source(entry, model, process, redactor)

    steps: list[int | None] = [*params.step] if params.step else [None]
    return [[choose(entry, step) for entry in entries] for step in steps]


def check_headers(
    model: Model, stacks: list[Stack], paths: Mapping[str, Path], config: Mapping[str, Any] | None
) -> list[str]:
    """Raise unless each file whose id is in `paths` is a LoRA for a transformer with this config. Return warnings."""
    experts = {expert.component: expert for expert in model.experts}
    files = {(component, file.id) for stack in stacks for lora in stack for component, file in lora.files.items()}
    warnings = []
    for component, file_id in sorted(files):
        if file_id in paths:
            path = paths[file_id]
            with as_invalid_request():
                warnings += check_lora(path.name, header_with_config(path), model, experts[component], config).warnings
    return warnings


@contextlib.contextmanager
def as_invalid_request() -> Iterator[None]:
    """Give a bad LoRA the error code that the generating process gives it."""
    try:
        yield
    except JobError as error:
        raise JobError("invalid_request", str(error)) from None


def _of_job(entry: LoraEntry, name: str, saves: list[SavedLora], model: Model) -> ChosenLora:
    files = {
        expert.component: ChosenFile(job=name, saved=saved)
        for expert in model.experts
        for saved in saves
        if saved.expert in (None, expert.name)
    }
    if not files:
        raise JobError("store", f"The LoRAs of {name} are not for {model.key}. Give one as a file in params.loras.")
    return ChosenLora(name=name, strength=entry.strength, files=files, step=max(saved.step for saved in saves))


def _of_sent_job(entry: LoraEntry, name: str, job: SentJob, step: int | None, model: Model) -> ChosenLora:
    step = step or max(job.saves)
    sources = job.saves.get(step, {})
    if not sources or not sources.keys() <= {expert.component for expert in model.experts}:
        raise JobError("invalid_request", f"{name} was sent with no {model.key} files for step {step}. Add them.")
    files = {component: ChosenFile(absolute_source(source)) for component, source in sources.items()}
    return ChosenLora(name=name, strength=entry.strength, files=files, step=step)


def _of_source(entry: LoraEntry, model: Model, process: ProcessConfig, redactor: Redactor) -> ChosenLora:
    """Read a source as `from_lora` is read. One file without a partner serves both of Wan 2.2's experts."""
    given = entry.source or []
    loras = param_name("params.loras")
    if len(given) > len(model.experts):
        raise JobError(
            "invalid_request",
            f"A source in {loras} has two files, but {model.key} has one transformer. Give each file its own entry.",
        )
    try:
        sources = lora_sources(Params(from_lora=given), model, process)
    except JobError:
        raise JobError(
            "invalid_request",
            f"{label(given[0])} in {loras} is named as one file of a pair. Give both files as its source, high noise "
            "first. To use one file for both experts, give it twice.",
        ) from None
    sources = [absolute_source(source) for source in sources]
    one_for_each = sources * (len(model.experts) // len(sources))
    files = {expert.component: ChosenFile(source) for expert, source in zip(model.experts, one_for_each, strict=True)}
    return ChosenLora(name=redactor.text(_name_of(sources[0])), strength=entry.strength, files=files)


def _name_of(source: str) -> str:
    """Return a file's name without its suffix. Any other end of a link may be a secret."""
    if not is_link(source):
        return Path(source).stem
    path = PurePosixPath(source.strip().partition("?")[0])
    return _UPLOAD_PREFIX.sub("", path.stem)[:200] if path.suffix == ".safetensors" else "lora"
