"""The download as a process of its own, which a cancel can kill and whose memory goes with it."""

import asyncio
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from lorapod.config.schema import ModelConfig
from lorapod.core.settings import Settings
from lorapod.models import MODELS, Model
from lorapod.process.subtask import ask_child, run_child
from lorapod.weights.resolve import Part, captioner_part, find_all, parts_of, recovery_part

_ADAPTER_GB = 0.45


class WeightsTask(BaseModel):
    model: str
    base: ModelConfig
    extra: list[str] = []

    def parts(self, settings: Settings) -> list[Part]:
        return parts_of(settings, MODELS[self.model], self.base, self.extra)


class CaptionerTask(BaseModel):
    source: str

    def parts(self, settings: Settings) -> list[Part]:
        return [captioner_part(settings, self.source)]


class RecoveryTask(BaseModel):
    adapter: str

    def parts(self, settings: Settings) -> list[Part]:
        return [recovery_part(settings, self.adapter)]


AnyOrder = WeightsTask | CaptionerTask | RecoveryTask


def local_paths(parts: list[Part]) -> dict[str, Path] | None:
    """Every part's path, if all of them are on this machine."""
    paths = {name: path for name, path in find_all(parts).items() if path}
    return paths if len(paths) == len(parts) else None


def _download() -> dict[str, Path]:
    from lorapod.weights.download import download_missing

    settings = Settings.from_env()
    order: AnyOrder = TypeAdapter(AnyOrder).validate_json(sys.argv[1])
    return download_missing(settings, order.parts(settings))


def cache_entry(settings: Settings, model: Model, paths: Mapping[str, Path | None]) -> dict[str, Any]:
    missing = [name for name, path in paths.items() if path is None]
    transformer = paths["transformer"]
    entry = {
        "model": model.key,
        "cache_repo": settings.cache_repo,
        "subfolder": model.subfolder,
        "cached": not missing,
        "path": str(transformer.parent) if transformer else None,
        "components": {name: str(path) if path else None for name, path in paths.items()},
        "missing_bytes": round(sum(model.components.get(name, _ADAPTER_GB) for name in missing) * 1e9),
    }
    return entry | {"reason": f"missing: {', '.join(missing)}"} if missing else entry


async def provide_weights(settings: Settings, order: AnyOrder, stop: asyncio.Event) -> dict[str, Path]:
    """Every part's path, after downloading those that are missing."""
    if paths := await asyncio.to_thread(lambda: local_paths(order.parts(settings))):
        return paths
    arguments = ["lorapod.weights.download_task", order.model_dump_json()]
    return await ask_child(arguments, what="The download", code="weights", stop=stop)


if __name__ == "__main__":
    sys.exit(run_child(_download, "weights"))
