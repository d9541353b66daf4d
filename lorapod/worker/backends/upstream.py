"""The backend for a checkout of ostris/ai-toolkit, which AI_TOOLKIT_DIR names."""

import asyncio
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from lorapod.config.checks import expert_turns
from lorapod.config.presets import RawSection
from lorapod.formats import events
from lorapod.formats.output_folder import OutputFolder
from lorapod.hardware.device import cuda_index
from lorapod.hardware.machine import Machine
from lorapod.hardware.nvml import Gpu, visible_gpu_id
from lorapod.models import Model
from lorapod.planning.precompile import PrecompileTask
from lorapod.planning.upstream import upstream_settings
from lorapod.planning.workload import Workload
from lorapod.preflight.validate import PreparedJob
from lorapod.process.stalls import CPU_PATIENCE, LONG_PATIENCE, StallLimit
from lorapod.process.supervisor import ChildProcess, ProcessExit
from lorapod.worker.backends.base import BackendPlan, Launch, common_block, save_block
from lorapod.worker.backends.upstream_dataset import export_datasets
from lorapod.worker.backends.upstream_events import UpstreamWatcher
from lorapod.worker.context import Context
from lorapod.worker.storage.restore import Restorer

# Keys of the job file that only lorapod's trainer knows.
_BUILTIN_PROCESS_KEYS = ("num_processes", "validation")
_BUILTIN_MODEL_KEYS = ("extras_name_or_path", "model_paths", "cuda_graphs", "shard", "quantized_matmul")
_BUILTIN_SAVE_KEYS = ("save_every_seconds", "save_early")


class UpstreamBackend:
    """The upstream trainer. It sends no events, has no automatic settings, and resumes from its newest LoRA."""

    is_builtin = False
    guards_output_folder = False
    first_phase: events.PhaseName = "training"

    def __init__(self, context: Context) -> None:
        self._context = context

    def warm_up(self) -> None:
        """Do nothing: upstream cannot start without its job file."""

    def extra_components(self, model: Model) -> list[str]:
        """Return the folders that upstream reads and lorapod's trainer does not."""
        return list(model.spec.upstream_components or ())

    def check_gpu(self, gpu: Gpu) -> None:
        """Accept any driver, since the checkout may have another version of torch than lorapod."""

    def plan_early(self, job: PreparedJob, machine: Machine) -> PrecompileTask | None:
        """Refuse nothing and compile nothing: the planner describes only lorapod's trainer."""
        return None

    def newest_resumable_step(self, outputs: OutputFolder, keys: Iterable[str]) -> int:
        periodic_steps = [step for step in outputs.saves_among(keys) if step is not None]
        return max(periodic_steps, default=0)

    async def restore(self, restorer: Restorer, emit: events.Emit) -> int:
        """Restore the newest LoRAs. Upstream's optimiser state is a pickle, so it never passes through a store."""
        step = await restorer.restore_loras()
        emit(events.Resumed(step=step))
        return step

    async def plan(self, workload: Workload, machine: Machine) -> BackendPlan:
        return BackendPlan(values=await asyncio.to_thread(upstream_settings, workload, machine))

    def write_job_file(self, launch: Launch) -> list[str]:
        job = launch.job
        block = common_block(launch)
        export_datasets(job.datasets, block, launch.scratch_folder / "dataset" / "plain")
        _apply_plan(block, launch)
        block["model"]["name_or_path"] = str(_link_diffusers_folder(launch))
        _remove_builtin_keys(block)
        _adapt_previews(block, job)
        if job.process.save.max_step_saves_to_keep is None:  # upstream's own default keeps only a few
            block["save"]["max_step_saves_to_keep"] = job.process.train.steps
        if len(job.model.experts) > 1:
            block["train"]["switch_boundary_every"] = expert_turns(job.model, job.process).length
        save_block(launch, block)

        network = job.process.network
        if network.lora_alpha == network.lora_rank:
            return []
        return ["ostris/ai-toolkit ignores lora_alpha for these models, and uses the value of lora_rank instead."]

    async def run(self, launch: Launch, emit: events.Emit) -> ProcessExit:
        context = self._context
        checkout = context.settings.ai_toolkit_dir
        command = [_python_of(checkout), str(checkout / "run.py"), str(launch.job_file)]
        # Upstream's progress bars are its only sign of life, and it prints nothing during the preview of a clip.
        patience = CPU_PATIENCE if launch.device == "cpu" else LONG_PATIENCE
        stall_limit = StallLimit(seconds=context.settings.stall_seconds, patience=patience, output_is_progress=True)
        watcher = UpstreamWatcher(launch.job, emit)
        watching = asyncio.create_task(watcher.watch())
        try:
            trainer = ChildProcess(command, env=_environment(launch), cwd=checkout)
            process_exit = await trainer.run(
                on_event=emit, stop=context.stop, overdue=context.deadline.is_overdue, stall_limit=stall_limit
            )
            watcher.report_last_files(exited_cleanly=process_exit.returncode == 0)
            return process_exit
        finally:
            watching.cancel()


def _apply_plan(block: RawSection, launch: Launch) -> None:
    """Write the plan's concrete values into the block, where an absent key means "automatic" only to lorapod."""
    block["model"] |= launch.plan.values
    block["train"]["gradient_checkpointing"] = block["model"].pop("gradient_checkpointing")


def _link_diffusers_folder(launch: Launch) -> Path:
    """Link the components, which may lie in several places, into the one folder that upstream expects."""
    folder = launch.scratch_folder / "model"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, path in launch.base_weights.items():
        (folder / name).symlink_to(path)
    return folder


def _remove_builtin_keys(block: RawSection) -> None:
    for key in _BUILTIN_PROCESS_KEYS:
        block.pop(key, None)
    for key in _BUILTIN_MODEL_KEYS:
        block["model"].pop(key, None)
    for key in _BUILTIN_SAVE_KEYS:
        block["save"].pop(key, None)


def _adapt_previews(block: RawSection, job: PreparedJob) -> None:
    for sample in block["sample"]["samples"]:
        if job.model.controls and "ctrl_img_1" in sample:
            sample[job.model.controls.upstream_key] = sample.pop("ctrl_img_1")
        if job.model.starts_from_picture and "ctrl_img_1" in sample:
            sample["ctrl_img"] = sample.pop("ctrl_img_1")
        if sample.pop("literal", False):  # upstream reads everything after any "--" as flags
            sample["prompt"] = re.sub("-{2,}", "-", sample["prompt"])


def _environment(launch: Launch) -> dict[str, str]:
    """Pass the seed, and hide the other GPUs: upstream takes the first that it sees, whatever the job file says."""
    environment = {"CUDA_VISIBLE_DEVICES": ""}
    if launch.device != "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = visible_gpu_id(cuda_index(launch.device))
    seed = launch.job.process.training_seed
    if seed is not None:
        environment["SEED"] = str(seed)
    return environment


def _python_of(checkout: Path) -> str:
    """Prefer the checkout's own virtual environment, because it pins other library versions than lorapod."""
    for venv in ("venv", ".venv"):
        python = checkout / venv / "bin" / "python"
        if python.exists():
            return str(python)
    return sys.executable
