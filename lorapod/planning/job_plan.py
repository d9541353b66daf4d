"""The plan for a job as it stands: its data, the weights that were found and the checkpoints that it has."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorapod.config.checks import has_stock_weights
from lorapod.config.schema import ProcessConfig
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.data.items import ScannedDataset
from lorapod.formats import model_file
from lorapod.formats.checkpoint import newest_precision
from lorapod.hardware.machine import Machine
from lorapod.models import RECOVERY, RECOVERY_REPO, Model
from lorapod.models.architecture import Architecture
from lorapod.models.spec import TEXT_ENCODER_ROLES
from lorapod.planning.planner import PlanResult, make_plan
from lorapod.planning.shared_cache import compile_cache
from lorapod.planning.workload import Workload, dataset_buckets, preview_buckets, usual_buckets
from lorapod.run_state import fingerprint

_SMALL_ENCODER_SHARE = 0.1  # of the stock text encoders' size


def transformer_config(model: Model, weights: Mapping[str, Path]) -> Mapping[str, Any]:
    """Return the config of the weights, or the stock one if they are not there yet."""
    if "transformer" in weights:
        return model_file.transformer_config(model, weights["transformer"])
    return model.stock_config


def workload_of(
    model: Model,
    process: ProcessConfig,
    datasets: Sequence[ScannedDataset] | None,
    weights: Mapping[str, Path],
    checkpoints: Mapping[int, Path],
) -> Workload:
    """Describe a job for the planner. Without `datasets` a usual one is assumed, and without `weights` stock ones."""
    architecture = _read_architecture(model, weights)
    step, precision = newest_precision(checkpoints)
    return Workload(
        model=model,
        process=process,
        architecture=architecture,
        buckets=dataset_buckets(model, process, datasets) if datasets else usual_buckets(model, process),
        previews=preview_buckets(model, process),
        steps_left=max(0, process.train.steps - step),
        recovery=_stock_recovery(model, process),
        precision=precision,
        has_negligible_encoders=_has_small_encoders(model, weights),
    )


def plan_workload(settings: Settings, workload: Workload, machine: Machine) -> PlanResult:
    """Plan a job. A shorter job gains from compiling if the plan's graphs are already in the compile cache."""
    _check_process_count(workload.process.num_processes, machine)
    if machine.is_cpu and not workload.process.model.compile:
        return make_plan(workload, machine)
    warm = make_plan(replace(workload, compile_cached=True), machine)
    if warm.plan.compile and compile_cache(settings, workload, warm.plan).is_file():
        return warm
    return make_plan(workload, machine)


def plan_without_cache(workload: Workload, machine: Machine) -> PlanResult:
    """Plan a job for a machine that cannot use this one's compile cache."""
    _check_process_count(workload.process.num_processes, machine)
    return make_plan(workload, machine)


def _read_architecture(model: Model, weights: Mapping[str, Path]) -> Architecture:
    config = transformer_config(model, weights)
    with contextlib.suppress(TypeError, ValueError):
        architecture = model.spec.architecture(config)
        if architecture.blocks:
            return architecture
    path = weights["transformer"] / "config.json"
    raise JobError("weights", f"The model sizes in {path} are not valid. Fix that file, or use other weights.")


def _stock_recovery(model: Model, process: ProcessConfig) -> tuple[str, str] | None:
    """Return the stock recovery adapter and its qtype, if the job may use them."""
    # Under a worker, the trainer may use the adapter only if the worker has fetched it.
    is_fetched = process.fingerprint.get("weights") == fingerprint.STOCK and RECOVERY in process.model.model_paths
    if model.recovery is None or not (is_fetched or has_stock_weights(model, process.model)):
        return None
    qtype, file = model.recovery
    return qtype, f"{RECOVERY_REPO}/{file}"


def _has_small_encoders(model: Model, weights: Mapping[str, Path]) -> bool:
    folders = [weights[name] for name in model.components_with(*TEXT_ENCODER_ROLES) if name in weights]
    size = sum(file.stat().st_size for folder in folders for file in folder.glob("*.safetensors"))
    return 0 < size < _SMALL_ENCODER_SHARE * model.spec.text.weight_bytes


def _check_process_count(requested: int | None, machine: Machine) -> None:
    if not requested or machine.ranks.size > 1:
        return
    limit = max(2, machine.cores) if machine.is_cpu else machine.gpu_count
    if requested > limit:
        raise JobError(
            "invalid_request",
            f"num_processes is {requested}, but the most that this machine can run is {limit}. "
            "Lower num_processes, or remove it.",
        )
