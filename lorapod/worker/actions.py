"""The actions. Each takes a checked request and returns its part of the result."""

import asyncio
import os

from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset, merge_params, preset_defaults
from lorapod.config.request import Request
from lorapod.core.allowed_paths import require_allowed
from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import JobError
from lorapod.core.redact import hf_token
from lorapod.core.results import Result
from lorapod.hardware.nvml import gpu_report
from lorapod.models import MODELS, Model
from lorapod.run_state import scratch
from lorapod.weights.download_task import WeightsTask, cache_entry, provide_weights
from lorapod.worker.context import Context


async def train(request: Request, context: Context) -> Result:
    # Imported here, so that the other actions start without Pillow and NumPy.
    from lorapod.worker.train import run

    return await run.train(request, context)


async def inspect(request: Request, context: Context) -> Result:
    from lorapod.worker import dry_run

    return await dry_run.inspect(request, context)


async def plan(request: Request, context: Context) -> Result:
    from lorapod.worker import dry_run

    return await dry_run.plan(request, context)


async def list_models(request: Request, context: Context) -> Result:
    details = {
        key: {
            "title": model.title,
            "purpose": model.purpose,
            "repo": model.repo,
            "kind": model.kind,
            "licence": model.licence,
            "gated": model.gated,
            "defaults": preset_defaults(model),
        }
        for key, model in MODELS.items()
    }
    return {"models": list(MODELS), "details": details}


async def status(request: Request, context: Context) -> Result:
    cache = context.settings.volume_cache
    return {
        "environment": {
            "is_runpod_cache": cache.parent.is_dir(),
            "hf_home": os.environ.get("HF_HOME") or "not set",
            "hf_token_set": hf_token() is not None,
            "gpu": gpu_report(),
            "ai_toolkit_dir": str(context.settings.ai_toolkit_dir),
            "cache_exists": cache.is_dir(),
        }
    }


async def check_cache(request: Request, context: Context) -> Result:
    def entry(model: Model) -> Result:
        parts = _order(model, request, context).parts(context.settings)
        return cache_entry(context.settings, model, {part.name: part.find() for part in parts})

    if request.named_model is None:
        return {"cache": await asyncio.to_thread(lambda: {key: entry(model) for key, model in MODELS.items()})}
    if request.model_key not in MODELS:
        return _unknown_model(request)
    return {"cache": await asyncio.to_thread(entry, request.known_model())}


async def prefetch(request: Request, context: Context) -> Result:
    if request.model_key not in MODELS:
        return _unknown_model(request)
    model = request.known_model()
    try:
        paths = await provide_weights(context.settings, _order(model, request, context), context.stop)
    except StoppedError:
        raise JobError("weights", "The worker was stopped during the download: send it again to go on.") from None
    return {"cache": cache_entry(context.settings, model, paths)}


async def cleanup(request: Request, context: Context) -> Result:
    freed = await asyncio.to_thread(scratch.cleanup, context.settings)
    return {"message": "Cleanup complete", "gpu": gpu_report(), "freed_bytes": freed}


def _order(model: Model, request: Request, context: Context) -> WeightsTask:
    """The weights that `train` would use with these params."""
    process = parse_process(merge_params(load_preset(model), request.params), "params.config.")
    require_allowed(context.settings, process.model.model_dump())
    return WeightsTask(model=model.key, base=process.model)


def _unknown_model(request: Request) -> Result:
    return {"cache": {"model": request.model_key, "cached": False, "reason": "unknown model"}}
