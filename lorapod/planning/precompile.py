"""Compiling a job's blocks in other processes, while the weights download and the dataset is encoded.

Compiling needs only shapes. The processes get their task through a folder, and hold a lock there until they exit.
So the worker can start them, and the trainer can wait for them. If one fails, the trainer compiles for itself.
"""

import contextlib
import functools
import logging
import pickle
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lorapod.core.files import take_lock
from lorapod.core.settings import Settings
from lorapod.hardware.machine import Machine
from lorapod.planning.memory import precompile_bytes
from lorapod.planning.planner import PlanResult
from lorapod.planning.shared_cache import compile_cache
from lorapod.process.installation import trainer_python

log = logging.getLogger(__name__)
RUN_FLAG = "--precompile"  # makes run.py such a process
FOLDER_FLAG = "--precompile-folder"  # gives a trainer the folder of the processes that are running
_CORES_EACH = 3  # one to trace, and the others for Triton and the trainer
_TASK = "task.pickle"
_LOCK = "running.lock"
_LOG = "log.txt"


@dataclass(frozen=True)
class Variant:
    """One graph to compile."""

    graph: int  # an index into `Architecture.graphs`
    is_selective: bool  # selectively checkpointed


@dataclass(frozen=True)
class PrecompileTask:
    plan_result: PlanResult
    config: Mapping[str, Any]  # the transformer's

    def shares(self) -> list[list[Variant]]:
        """Return the work of each process. There are as many as the cores and the spare VRAM allow."""
        plan = self.plan_result.plan
        variants = self._variants()
        spare_bytes = plan.budget_bytes - plan.peak_before_training
        by_memory = spare_bytes // precompile_bytes(self.plan_result.workload, plan)
        by_cores = self.plan_result.machine.cores // _CORES_EACH
        count = max(1, min(len(variants), by_cores, by_memory))
        return [variants[index::count] for index in range(count)]

    def _variants(self) -> list[Variant]:
        plan = self.plan_result.plan
        modes = []
        if any(bucket.selective_blocks < plan.blocks for bucket in plan.buckets):
            modes.append(False)
        if any(bucket.selective_blocks for bucket in plan.buckets):
            modes.append(True)
        graphs = range(len(self.plan_result.workload.architecture.graphs))
        return [Variant(graph, is_selective) for graph in graphs for is_selective in modes]


@dataclass(frozen=True)
class Precompile:
    """The processes that are compiling, and the folder that they share."""

    folder: Path
    processes: "list[subprocess.Popen[bytes]]"

    def serves(self, settings: Settings, fit: PlanResult) -> bool:
        """Return whether the final plan needs these graphs, and they have not come from the store meanwhile."""
        early = read_task(self.folder).plan_result
        wanted = compile_cache(settings, fit.workload, fit.plan)
        return _is_useful(settings, fit) and compile_cache(settings, early.workload, early.plan) == wanted

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()


@contextlib.contextmanager
def precompiling(settings: Settings, task: PrecompileTask) -> Iterator[Precompile | None]:
    """Start the processes if the plan gains from them. They are stopped on leaving the block."""
    if not _is_useful(settings, task.plan_result):
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="lorapod-precompile-") as name:  # only this user can write to it
        folder = Path(name)
        (folder / _TASK).write_bytes(pickle.dumps(task))
        command = [*trainer_python(), str(settings.ai_toolkit_dir / "run.py"), RUN_FLAG, name]
        running = Precompile(folder, [])
        try:
            with (folder / _LOCK).open("w") as lock, (folder / _LOG).open("a") as output:
                take_lock(lock.fileno())
                streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                for index in range(len(task.shares())):
                    process = subprocess.Popen([*command, str(index)], pass_fds=[lock.fileno()], **streams)
                    running.processes.append(process)
            log.info("Compiling the model in the background")
            yield running
        finally:
            running.stop()


def read_task(folder: Path) -> PrecompileTask:
    return pickle.loads((folder / _TASK).read_bytes())


def without_precompile(machine: Machine, folder: Path | None) -> Machine:
    """Return the machine as training will find it: the processes free their VRAM before the first step."""
    if folder is None:
        return machine
    return replace(machine, free_bytes=max(machine.free_bytes, read_task(folder).plan_result.machine.free_bytes))


def has_room(folder: Path | None, needed_bytes: int) -> bool:
    """Return whether the processes leave this much VRAM for the trainer."""
    return folder is None or needed_bytes <= _spare_bytes(folder)


def make_room(folder: Path | None, needed_bytes: int) -> None:
    """Wait for the processes if they do not leave this much VRAM for the trainer."""
    if not has_room(folder, needed_bytes):
        wait_for(folder)


def is_running(folder: Path | None) -> bool:
    if folder is None:
        return False
    with (folder / _LOCK).open() as lock:
        return not take_lock(lock.fileno(), shared=True, wait=False)


def wait_for(folder: Path | None) -> None:
    """Wait until the processes have exited, and log whatever they have printed."""
    if folder is None:
        return
    with (folder / _LOCK).open() as lock:
        take_lock(lock.fileno(), shared=True)
    printed = (folder / _LOG).read_text(errors="replace").strip()
    if printed:
        log.info("Output of the background compiler: %s", printed[-2000:])
        (folder / _LOG).write_text("")


@functools.lru_cache(maxsize=1)  # each eager step asks
def _spare_bytes(folder: Path) -> int:
    task = read_task(folder)
    plan = task.plan_result.plan
    bytes_each = precompile_bytes(task.plan_result.workload, plan)
    return plan.budget_bytes - len(task.shares()) * bytes_each


def _is_useful(settings: Settings, fit: PlanResult) -> bool:
    """Return whether to compile ahead. On a CPU that would slow the trainer, and a cache makes it needless."""
    if fit.machine.is_cpu or not fit.plan.can_precompile:
        return False
    return not compile_cache(settings, fit.workload, fit.plan).is_file()
