"""How the job file and the command differ between our trainer and a user's ostris/ai-toolkit checkout."""

import copy
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorapod.config.checks import expert_turns
from lorapod.config.job_file import dump_job
from lorapod.config.presets import Block
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.settings import Settings
from lorapod.data.images import read_control
from lorapod.data.items import dump_items
from lorapod.formats.checkpoint import Fingerprint
from lorapod.hardware.device import cuda_index
from lorapod.hardware.nvml import visible_card
from lorapod.models import Model
from lorapod.planning.planner import PlanResult
from lorapod.planning.precompile import Precompile
from lorapod.preflight.plan import WorkerPlan
from lorapod.preflight.validate import PreparedJob
from lorapod.weights.resolve import ADAPTER
from lorapod.worker.backends.upstream_dataset import export_dataset, save_plain

_TIMED_BY_THEN_SECONDS = 1800  # with more time than this, the ordinary saves have been timed before it matters
_OUR_MODEL_KEYS = ("extras_name_or_path", "model_paths", "cuda_graphs", "shard", "quantized_matmul")


@dataclass(frozen=True, kw_only=True)
class Launch:
    device: str
    job_file: Path
    fit: PlanResult | None = None
    precompile: Precompile | None = None
    command: list[str] = field(default_factory=list)  # of a checkout: our own trainer is on standby
    env: dict[str, str] = field(default_factory=dict)
    cwd: Path | None = None
    warnings: list[str] = field(default_factory=list)


def require_trainer(settings: Settings) -> None:
    if not (settings.ai_toolkit_dir / "run.py").is_file():
        raise JobError(
            "trainer",
            f"AI_TOOLKIT_DIR {settings.ai_toolkit_dir} has no run.py: correct it, or unset it to use our trainer.",
        )


def extra_components(settings: Settings, model: Model) -> list[str]:
    """ostris/ai-toolkit also reads FLUX's scheduler config, which we have no use for."""
    return ["scheduler"] if not settings.own_trainer and model.family == "flux" else []


def write_launch(
    settings: Settings,
    job: PreparedJob,
    device: str,
    weights: Mapping[str, Path],
    folder: Path,
    *,
    fingerprint: Fingerprint,
    planned: WorkerPlan,
    seconds_left: float | None,
) -> Launch:
    """Write `job.yaml` into the job's folder, and say how to run it."""
    block = copy.deepcopy(job.block)
    block["device"] = device
    block["save"].pop("push_to_hub", None)  # the worker pushes, within its deadline
    paths = {**weights, **planned.weights}
    block["model"].pop("assistant_lora_path", None)
    if ADAPTER in paths:
        block["model"]["assistant_lora_path"] = str(paths.pop(ADAPTER))
    script, job_file = str(settings.ai_toolkit_dir / "run.py"), folder / "job.yaml"
    if settings.own_trainer:
        block["fingerprint"] = fingerprint
        if seconds_left is not None:
            block["seconds_left"] = seconds_left
            block["save"] |= {"save_early": True} if seconds_left < _TIMED_BY_THEN_SECONDS else {}
        block["model"]["model_paths"] = {name: str(path) for name, path in paths.items()}
        for number, (written, dataset) in enumerate(zip(block["datasets"], job.datasets, strict=True)):
            written["manifest"] = str(folder / "dataset" / f"items-{number}.json")
            atomic_write(Path(written["manifest"]), dump_items(dataset.items))
        launch = Launch(device=device, job_file=job_file, fit=planned.fit)
    else:
        _export_data(block, job, folder / "dataset" / "plain")
        launch = Launch(
            device=device,
            job_file=job_file,
            command=[_python_of(settings.ai_toolkit_dir), script, str(job_file)],
            env=_peer_environment(job, device),
            cwd=settings.ai_toolkit_dir,
            warnings=_adapt_for_peer(block, job, _diffusers_folder(folder / "model", paths), planned.peer_values),
        )
    atomic_write(job_file, dump_job(job.name, block, {"name": job.name}).encode())
    return launch


def _export_data(block: Block, job: PreparedJob, folder: Path) -> None:
    pairs = enumerate(zip(job.datasets, block["datasets"], strict=True))
    block["datasets"] = [entry for n, pair in pairs for entry in export_dataset(*pair, folder / str(n))]
    own = {str(control.path) for dataset in job.datasets for item in dataset.items for control in item.controls}
    for number, sample in enumerate(block["sample"]["samples"]):
        for key in [key for key, value in sample.items() if key.startswith("ctrl_img") and value in own]:
            sample[key] = str(save_plain(read_control(Path(sample[key])), folder, f"preview-{number}-{key}"))


def _peer_environment(job: PreparedJob, device: str) -> dict[str, str]:
    """It takes the first card that it sees, whatever the job file says."""
    seed = {} if job.process.training_seed is None else {"SEED": str(job.process.training_seed)}
    return seed | {"CUDA_VISIBLE_DEVICES": "" if device == "cpu" else visible_card(cuda_index(device))}


def _python_of(checkout: Path) -> str:
    """A checkout pins other library versions than ours, so its own environment comes first."""
    own = (checkout / venv / "bin" / "python" for venv in ("venv", ".venv"))
    return str(next((python for python in own if python.exists()), sys.executable))


def _diffusers_folder(folder: Path, paths: Mapping[str, Path]) -> Path:
    """Components that were found in several places, linked into the one folder that it expects."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, path in paths.items():
        (folder / name).symlink_to(path)
    return folder


def _adapt_for_peer(block: Block, job: PreparedJob, model_folder: Path, values: Mapping[str, Any]) -> list[str]:
    """Leave only keys that it knows, with concrete values where we mean 'automatic'."""
    model = {**block["model"], **values, "name_or_path": str(model_folder)}
    block["train"]["gradient_checkpointing"] = model.pop("gradient_checkpointing")
    block["model"] = {key: value for key, value in model.items() if key not in _OUR_MODEL_KEYS}
    block.pop("num_processes", None)
    block.pop("validation", None)
    block["save"] = {
        key: value for key, value in block["save"].items() if key not in ("save_every_seconds", "save_early")
    }
    if len(job.model.experts) > 1:
        block["train"]["switch_boundary_every"] = expert_turns(job.model, job.process).length
    for item in block["sample"]["samples"]:
        if job.model.max_controls == 1 and "ctrl_img_1" in item:  # the only name that it reads for this model
            item["ctrl_img"] = item.pop("ctrl_img_1")
        if item.pop("literal", False):  # it reads everything after any "--" as flags
            item["prompt"] = re.sub("-{2,}", "-", item["prompt"])
    network = job.process.network
    if network.lora_alpha == network.lora_rank:
        return []
    return ["ostris/ai-toolkit ignores lora_alpha for these models, and trains as if it equalled the rank."]
