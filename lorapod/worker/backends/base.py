"""What the worker needs from a trainer, and the parts of a launch that all trainers share."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from lorapod.config.job_file import dump_job
from lorapod.config.presets import RawSection
from lorapod.core import urls
from lorapod.core.files import atomic_write
from lorapod.formats import events
from lorapod.formats.checkpoint import Fingerprint
from lorapod.formats.output_folder import OutputFolder
from lorapod.hardware.machine import Machine
from lorapod.hardware.nvml import Gpu
from lorapod.models import Model
from lorapod.planning.planner import PlanResult
from lorapod.planning.precompile import Precompile, PrecompileTask
from lorapod.planning.workload import Workload
from lorapod.preflight.validate import PreparedJob
from lorapod.process.supervisor import ProcessExit
from lorapod.weights.resolve import ADAPTER
from lorapod.worker.storage.restore import Restorer


@dataclass(frozen=True, kw_only=True)
class BackendPlan:
    """How a backend fits a job to the machine."""

    values: Mapping[str, Any]  # as the result's `plan` shows them
    plan_result: PlanResult | None = None  # the planner's full answer, if the trainer follows it
    extra_weights: Mapping[str, Path] = field(default_factory=dict)  # needed only because of this plan


@dataclass(frozen=True, kw_only=True)
class Launch:
    """All that a trainer needs in order to start."""

    job: PreparedJob
    device: str
    weights: Mapping[str, Path]  # by component
    plan: BackendPlan
    fingerprint: Fingerprint
    seconds_left: int | None  # until the job's deadline, if it has one
    precompile: Precompile | None
    scratch_folder: Path

    @property
    def job_file(self) -> Path:
        return self.scratch_folder / "job.yaml"

    @property
    def base_weights(self) -> dict[str, Path]:
        """Return the weights without the training adapter, which has a key of its own in the job file."""
        return {name: path for name, path in self.weights.items() if name != ADAPTER}


class Backend(Protocol):
    """A trainer, as the worker drives it. The methods are in the order in which a job calls them."""

    is_builtin: bool  # for the fingerprint and the report, which both name the trainer
    guards_output_folder: bool  # whether a job without a store refuses an output folder that holds another job
    first_phase: events.PhaseName  # the phase that is shown from the trainer's start until it reports one

    def warm_up(self) -> None:
        """Start whatever can run before the job is known to be valid."""

    def extra_components(self, model: Model) -> list[str]:
        """List the components that the trainer reads besides those that the model declares."""

    def check_gpu(self, gpu: Gpu) -> None:
        """Raise if the trainer is known not to run on this GPU."""

    def plan_early(self, job: PreparedJob, machine: Machine) -> PrecompileTask | None:
        """Raise if the job cannot fit, before its weights are downloaded. Return what could be compiled meanwhile."""

    def newest_resumable_step(self, outputs: OutputFolder, keys: Iterable[str]) -> int:
        """Return the latest step that the trainer could resume from with these files, or 0."""

    async def restore(self, restorer: Restorer, emit: events.Emit) -> int:
        """Put the files that the trainer resumes from into the output folder. Return their step, or 0."""

    async def plan(self, workload: Workload, machine: Machine) -> BackendPlan:
        """Fit the job to the machine, and fetch any weights that the plan adds."""

    def write_job_file(self, launch: Launch) -> list[str]:
        """Write `launch.job_file` and the files that it refers to. Return any warnings."""

    async def run(self, launch: Launch, emit: events.Emit) -> ProcessExit:
        """Run the trainer until it exits or the job must stop, and pass its events to `emit`."""


def common_block(launch: Launch) -> RawSection:
    """Return a copy of the job's block with the changes that every trainer needs."""
    block = copy.deepcopy(launch.job.block)
    block["device"] = launch.device
    block["save"].pop("push_to_hub", None)  # the worker pushes, within its deadline
    for key, source in block["model"].items():
        if key.endswith("name_or_path") and source:  # a link may be signed, and the trainer gets its file's path
            block["model"][key] = urls.label(source)
    block["model"].pop("assistant_lora_path", None)
    if ADAPTER in launch.weights:
        block["model"]["assistant_lora_path"] = str(launch.weights[ADAPTER])
    return block


def save_block(launch: Launch, block: RawSection) -> None:
    """Write the finished block to `launch.job_file`."""
    name = launch.job.name
    atomic_write(launch.job_file, dump_job(name, block, {"name": name}).encode())
