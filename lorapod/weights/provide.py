"""The worker's view of the weights: what is cached, and getting the rest."""

import asyncio
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorapod import events
from lorapod.errors import JobError
from lorapod.models import Model
from lorapod.process.supervisor import supervise
from lorapod.settings import Settings
from lorapod.weights.child import Order, local_paths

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


async def provide_weights(settings: Settings, order: Order, stop: asyncio.Event) -> dict[str, Path] | None:
    """Every part's path, after downloading those that are missing; None if `stop` came first."""
    if paths := await asyncio.to_thread(lambda: local_paths(order.parts(settings))):
        return paths
    seen: list[events.Event] = []
    command = [sys.executable, "-m", "lorapod.weights.child", order.model_dump_json()]
    ending = await supervise(command, on_event=seen.append, stop=stop)
    for event in seen:
        if isinstance(event, events.Failed):
            raise JobError(event.code, event.message)
        if isinstance(event, events.WeightsFound):
            return {name: Path(path) for name, path in event.paths.items()}
    if ending.stopped:
        return None
    raise ending.error("The download", "weights")
