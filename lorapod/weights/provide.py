"""The worker's view of the weights: what is cached, and getting the rest."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorapod.models import Model
from lorapod.process.child import ask_child
from lorapod.settings import Settings
from lorapod.weights.child import AnyOrder, local_paths

_ADAPTER_GB = 0.45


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
    arguments = ["lorapod.weights.child", order.model_dump_json()]
    return await ask_child(arguments, what="The download", code="weights", stop=stop)
