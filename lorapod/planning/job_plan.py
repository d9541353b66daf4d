"""The plan for a job as it stands: its data, the weights that were found and the checkpoints that it has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorapod.config.checks import has_stock_weights
from lorapod.config.schema import ProcessConfig
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.data.items import ScannedDataset
from lorapod.formats.checkpoint import newest_precision
from lorapod.formats.diffusers_folder import read_config
from lorapod.hardware.machine import Machine
from lorapod.models import RECOVERY, RECOVERY_REPO, Model
from lorapod.models.blocks import architecture_of
from lorapod.planning.encoders import TEXT_ENCODER_BYTES
from lorapod.planning.planner import PlanResult, make_plan
from lorapod.planning.shared_cache import compile_cache
from lorapod.planning.workload import Workload, dataset_buckets, preview_buckets, usual_buckets
from lorapod.run_state import fingerprint


def transformer_config(model: Model, weights: Mapping[str, Path]) -> Mapping[str, Any]:
    """Return the config of the weights, or the stock one if they are not there yet."""
    return read_config(weights["transformer"]) if "transformer" in weights else model.stock_config


def workload_of(
    model: Model,
    process: ProcessConfig,
    datasets: Sequence[ScannedDataset] | None,
    weights: Mapping[str, Path],
    checkpoints: Mapping[int, Path],
) -> Workload:
    """With no `datasets` a usual one is assumed, and for `weights` that are not there, the stock ones' sizes."""
    config = transformer_config(model, weights)
    try:
        if not (architecture := architecture_of(model.family, config)).blocks:
            raise ValueError
    except (TypeError, ValueError):
        raise JobError(
            "weights", f"The sizes in {weights['transformer']}/config.json are not a model's: use other weights."
        ) from None
    encoders = [
        file for name, folder in weights.items() if name.startswith("text_enc") for file in folder.glob("*.safetensors")
    ]
    # Under a worker, the trainer may use the stock adapter only if the worker has fetched it.
    is_stock = has_stock_weights(model, process.model) or (
        process.fingerprint.get("weights") == fingerprint.STOCK and RECOVERY in process.model.model_paths
    )
    step, precision = newest_precision(checkpoints)
    return Workload(
        model=model,
        process=process,
        architecture=architecture,
        buckets=dataset_buckets(model, process, datasets) if datasets else usual_buckets(model, process),
        previews=preview_buckets(model, process),
        steps_left=max(0, process.train.steps - step),
        recovery=(model.recovery[0], f"{RECOVERY_REPO}/{model.recovery[1]}") if model.recovery and is_stock else None,
        precision=precision,
        small_encoders=0 < sum(file.stat().st_size for file in encoders) < TEXT_ENCODER_BYTES[model.family][0] / 10,
    )


def fit_job(settings: Settings, workload: Workload, machine: Machine) -> PlanResult:
    """Compiling pays sooner if the graphs of the plan that it leads to are in the cache."""
    asked = workload.process.num_processes
    if (
        asked
        and asked > (most := max(2, machine.cores) if machine.is_cpu else machine.cards)
        and machine.ranks.size == 1
    ):
        raise JobError(
            "invalid_request", f"num_processes is {asked}, but this machine can run {most}: lower it, or remove it."
        )
    if machine.is_cpu and not workload.process.model.compile:
        return make_plan(workload, machine)
    warm = make_plan(replace(workload, compile_cached=True), machine)
    if warm.plan.compile and compile_cache(settings, workload, warm.plan).is_file():
        return warm
    return make_plan(workload, machine)
