"""Downloading weights in a child process, so that a cancel can kill it and its memory is freed afterwards."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from lorapod.config.schema import ModelConfig
from lorapod.core.redact import hf_token
from lorapod.core.settings import Settings
from lorapod.models import MODELS, Model
from lorapod.process.task import run_task
from lorapod.weights.resolve import (
    Part,
    captioner_part,
    distilled_part,
    find_all,
    parts_of,
    recovery_part,
    score_model_part,
)
from lorapod.weights.verify import check_hub_configs, check_hub_files

_ADAPTER_GB = 0.45  # the rough size of a training adapter


class WeightsTask(BaseModel):
    model: str
    base: ModelConfig
    extra: list[str] = []
    with_distilled: bool = False

    def parts(self, settings: Settings) -> list[Part]:
        parts = parts_of(settings, MODELS[self.model], self.base, self.extra)
        if self.with_distilled:
            parts.append(distilled_part(settings, MODELS[self.model], self.base))
        return parts


class DistilledTask(BaseModel):
    """The distilled transformer alone, so that a job can do without it."""

    model: str
    base: ModelConfig

    def parts(self, settings: Settings) -> list[Part]:
        return [distilled_part(settings, MODELS[self.model], self.base)]


class CaptionerTask(BaseModel):
    source: str

    def parts(self, settings: Settings) -> list[Part]:
        return [captioner_part(settings, self.source)]


class ScoreModelTask(BaseModel):
    score_model: str

    def parts(self, settings: Settings) -> list[Part]:
        return [score_model_part(settings, self.score_model)]


class RecoveryTask(BaseModel):
    adapter: str

    def parts(self, settings: Settings) -> list[Part]:
        return [recovery_part(settings, self.adapter)]


AnyTask = WeightsTask | DistilledTask | CaptionerTask | ScoreModelTask | RecoveryTask


def local_paths(parts: list[Part]) -> dict[str, Path] | None:
    """Return every part's path, or None if any of them is not on this machine."""
    paths = {name: path for name, path in find_all(parts).items() if path}
    return paths if len(paths) == len(parts) else None


def settled_paths(parts: list[Part]) -> dict[str, Path] | None:
    """Return `local_paths`, unless a part comes from a link, whose file may have been replaced since its download."""
    paths = local_paths(parts)
    return None if any(part.link for part in parts) else paths


def download_weights(task: AnyTask) -> dict[str, Path]:
    """Download the parts that are missing, and return every part's path."""
    from lorapod.weights.download import download_missing  # only the child process pays for huggingface_hub's import

    settings = Settings.from_env()
    parts = task.parts(settings)
    if isinstance(task, WeightsTask):
        check_hub_configs(MODELS[task.model], task.base, hf_token())
    if isinstance(task, WeightsTask | DistilledTask):
        check_hub_files(MODELS[task.model], parts, hf_token())
    return download_missing(settings, parts)


def cache_entry(settings: Settings, model: Model, paths: Mapping[str, Path | None]) -> dict[str, Any]:
    """Describe which of a model's weights are on this machine, as a job's result shows it."""
    missing = [name for name, path in paths.items() if path is None]
    transformer = paths["transformer"]
    entry: dict[str, Any] = {
        "model": model.key,
        "cache_repo": settings.cache_repo,
        "subfolder": model.subfolder,
        "cached": not missing,
        "path": str(transformer.parent) if transformer else None,
        "components": {name: str(path) if path else None for name, path in paths.items()},
        "missing_bytes": round(sum(model.gigabytes.get(name, _ADAPTER_GB) for name in missing) * 1e9),
    }
    if missing:
        entry["reason"] = f"missing: {', '.join(missing)}"
    return entry


async def provide_weights(settings: Settings, task: AnyTask, stop: asyncio.Event) -> dict[str, Path]:
    """Return every part's path, after downloading those that are missing."""
    paths = await asyncio.to_thread(lambda: settled_paths(task.parts(settings)))
    if paths:
        return paths
    return await run_task(download_weights, task, what="The weights download", code="weights", stop=stop)
