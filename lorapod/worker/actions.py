"""The actions that a request can name. Each takes the parsed request and returns its part of the result."""

import asyncio
import os
from dataclasses import asdict

from lorapod.config.distilled import previewed_distilled
from lorapod.config.generate_request import GenerateRequest
from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset, merge_params, preset_defaults
from lorapod.config.request import Request
from lorapod.core.allowed_paths import require_allowed_paths
from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import JobError
from lorapod.core.redact import hf_token
from lorapod.core.results import Result
from lorapod.hardware.nvml import gpu_report
from lorapod.models import MODELS, Model
from lorapod.models.choice import GOALS, proposals
from lorapod.models.default_jobs import DEFAULT_JOBS, QUOTED_GPU
from lorapod.models.licences import terms_of
from lorapod.run_state import scratch
from lorapod.weights.download_task import WeightsTask, cache_entry, local_paths, provide_weights
from lorapod.weights.score_model import prefetch_score_model
from lorapod.worker.context import Context


async def train(request: Request, context: Context) -> Result:
    # Imported here, so that the other actions start without Pillow and NumPy.
    from lorapod.worker.train import run

    await context.warm.release()
    return await run.train(request, context)


async def generate(request: GenerateRequest, context: Context) -> Result:
    from lorapod.worker.generate import run

    return await run.generate(request, context)


async def caption(request: Request, context: Context) -> Result:
    from lorapod.worker import caption_action

    return await caption_action.caption(request, context)


async def delete(request: Request, context: Context) -> Result:
    from lorapod.worker import delete_action

    return await delete_action.delete(request, context)


async def inspect(request: Request, context: Context) -> Result:
    from lorapod.worker import dry_run

    return await dry_run.inspect(request, context)


async def plan(request: Request | GenerateRequest, context: Context) -> Result:
    from lorapod.worker import dry_run

    if isinstance(request, GenerateRequest):
        from lorapod.worker.generate import quote

        return await quote.plan(request, context)
    return await dry_run.plan(request, context)


async def list_models(request: Request, context: Context) -> Result:
    return {
        "models": list(MODELS),
        "details": {key: _model_details(model) for key, model in MODELS.items()},
        "proposals": {kind: [model.key for model in proposals(kind)] for kind in GOALS},
    }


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
        },
        "loaded": context.warm.describe(),
    }


async def check_cache(request: Request, context: Context) -> Result:
    """Report which weights are on this worker, for the model that the request names or else for every model."""

    def check_model(model: Model) -> Result:
        parts = _weights_task(model, request, context).parts(context.settings)
        paths = {part.name: part.find() for part in parts}
        return cache_entry(context.settings, model, paths)

    def check_all_models() -> Result:
        return {key: check_model(model) for key, model in MODELS.items()}

    if request.named_model is None:
        return {"cache": await asyncio.to_thread(check_all_models)}
    if request.model_key not in MODELS:
        return _unknown_model(request)
    return {"cache": await asyncio.to_thread(check_model, request.known_model())}


async def prefetch(request: Request, context: Context) -> Result:
    """Download a model's weights ahead of a job."""
    if request.model_key not in MODELS:
        return _unknown_model(request)
    model = request.known_model()
    task = _weights_task(model, request, context)
    if not await asyncio.to_thread(lambda: local_paths(task.parts(context.settings))):
        await context.warm.unload()  # the download may have to evict that model's files
    try:
        paths = await provide_weights(context.settings, task, context.stop)
        process = parse_process(merge_params(load_preset(model), request.params), "params.config.")
        await prefetch_score_model(context.settings, process, context.stop)
    except StoppedError:
        raise JobError(
            "weights", "The worker was stopped during the download. Send the request again to resume."
        ) from None
    return {"cache": cache_entry(context.settings, model, paths)}


async def cleanup(request: Request, context: Context) -> Result:
    freed_bytes = await asyncio.to_thread(scratch.cleanup, context.settings)
    return {"message": "Cleanup complete", "gpu": gpu_report(), "freed_bytes": freed_bytes}


def _model_details(model: Model) -> Result:
    terms = terms_of(model)
    return {
        "title": model.title,
        "purpose": model.purpose,
        "repo": model.repo,
        "kind": model.kind,
        "kinds": list(model.kinds),
        "licence": model.licence,
        "commercial_use": terms.commercial_use,
        "licence_summary": terms.summary,
        "gated": model.gated,
        "defaults": preset_defaults(model),
        "estimates": {kind: asdict(DEFAULT_JOBS[model.key, kind]) | {"gpu": QUOTED_GPU} for kind in model.kinds},
    }


def _weights_task(model: Model, request: Request, context: Context) -> WeightsTask:
    """Describe the weights that `train` would use with the request's params."""
    block = merge_params(load_preset(model), request.params)
    process = parse_process(block, "params.config.")
    require_allowed_paths(context.settings, process.model.model_dump())
    return WeightsTask(model=model.key, base=process.model, with_distilled=bool(previewed_distilled(model, process)))


def _unknown_model(request: Request) -> Result:
    return {"cache": {"model": request.model_key, "cached": False, "reason": "unknown model"}}
